"""The words for each reason. A doubt is a clause, and a caveat is a sentence."""

from fedasr.reasons import Code, Reason

_WORDS: dict[Code, str] = {
    "failed": "{share:.0%} of the clients failed",
    "unmoved": "{share:.0%} of the updates were zero, or mostly lost to rounding",
    "unread": "no attack read these parts of the replies: {names}",
    "telling-metrics": "these numbers in the replies give the answer away by themselves: {names}",
    "unrecorded-rounds": "these rounds were not recorded: {rounds}",
    "uncounted": "the capture's count of its replies is missing, so some may be lost",
    "only-sums": "secure aggregation left only cohorts' means, and no single update to learn from",
    "fewer-updates": "it saw {seen:,} of the {allowed:,} updates that the defense lets a device "
    "send",
    "old-capture": "a capture of version {version} does not record all that the replies held",
    "without-linear": "the updates are noisy or averaged, and the attack linear was not run",
    "not-for-noise": "the updates are noisy or averaged, and these attacks are not built for that",
    "other-corpus": "its shadows come from another corpus than the targets",
    "other-training": "its shadows were trained otherwise than the targets",
    "other-weights": "its shadows did not have the weights or settings that each device was sent",
    "first-updates": "the devices took part in different rounds, so only their first was read",
    "stale": "its shadows come from an earlier model",
    "no-trap": "the server {server} found no way to alter this model for this training",
    "one-trap": "a trap's failure shows little, as one that is built otherwise may still work",
    "sent-by-class": "the weights or settings sent, or the cohorts, may follow the class, so only "
    "each speaker's first update was read, and only those who were treated alike can show a leak",
    "sent-otherwise": "only speakers whose last updates started from the same weights were "
    "compared",
    "same-text": "everyone says the same text",
    "shared-sentences": "the texts that it had to choose between have sentences in common",
    "not-finite": "its scores are not finite",
    "constant": "what it reads is empty, or the same throughout",
    "one-class": "it put every target in one class",
    "ranks": "the AUC shows that the scores may still partly separate the classes",
    "luck": "the score is above the proven bound, which is sampling error",
    "proven": "the proven bound says more than so few speakers can",
    "few-speakers": "more target speakers are needed to tell",
    "some-attacks": "Only some of the built-in attacks were run. {absent} may find more.",
    "own-app": "The run is {folder}. Its audio and its defense are not known, so it has no "
    "baselines, bound or worst-case distinguishing test.",
    "other-replies": "Replies to evaluation or queries held these values, which no attack read: "
    "{names}.",
    "unread-metrics": "The replies also held these numbers, which no attack read: {names}.",
    "same-speech": "If a client trained on the same speech twice, or always through one "
    "microphone, that may be what is linked.",
    "several-sentences": "The table has several sentences for a speaker. Each update is scored "
    "against the one that it matches best, as are the other speakers' sentences that it is "
    "compared with.",
    "mixed-speakers": "Some speakers are in more than one class, and count in each: {speakers}. "
    "Check their labels, and that each id is one person.",
    "follows-class": "{trait} follows the class ({counts}), and may be a confounder.",
    "never-picked": "The strategy never picked {devices}, so they are not among the targets.",
    "few-permutations": "The classifier of {attacks} is fitted anew for each permutation. So this "
    "run has {permutations} permutations, and that attack has no study by layer.",
}


def worded(reason: Reason) -> str:
    words = _WORDS[reason.code].format(**reason.facts)
    return f"with {reason.shadows} shadows, {words}" if reason.shadows else words
