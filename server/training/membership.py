"""Whose speech trained a model? The attacker has the first and the last W_g, and the recordings."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from fedasr.planning.held_out import Speakers, Turns
from fedasr.planning.plan import CheckedUtterance, in_turns
from fedasr.progress import Progress
from fedasr.results.summaries import Membership
from fedasr.statistics.membership import MembershipScore, judge_membership
from fedasr.storage.digests import digest
from server.training.federated import Diverged, Trained

_HELD_BACK = 0.2
_MOST_SPEAKERS, _MOST_EACH = 50, 2
"""Of the members and of the others, so many speakers are scored, on so many utterances a kind."""


@dataclass(frozen=True)
class Dealt:
    """This divides each speaker's utterances, at random, into trainable and held back."""

    trainable: Speakers
    held_back: Speakers

    @classmethod
    def of(cls, speakers: Speakers, seed: int) -> "Dealt":
        trainable, held_back = [], []
        for own in speakers:
            shuffled = sorted(own, key=lambda u: digest(seed, u.recording.digest))
            held = max(round(_HELD_BACK * len(own)), 1) if len(own) > 1 else 0
            trainable.append(shuffled[: len(own) - held])
            held_back.append(shuffled[len(own) - held :])
        return cls(trainable, held_back)


def membership_in(
    trained: Trained,
    dealt: Dealt,
    strangers: Speakers,
    separation: float | None,
    progress: Progress,
) -> Membership:
    """Tests a model that was trained on `dealt`. `separation` is the guarantee's mu, if any."""
    plan, scorer = trained.plan, trained.scorer

    def losses(speech: Sequence[CheckedUtterance]) -> list[np.ndarray]:
        before = scorer.losses(scorer.start.sent, speech, progress)
        after = scorer.losses(trained.final, speech, progress)
        if np.isnan(after[np.isfinite(before)]).any():
            raise Diverged(plan.rounds, "the loss is not finite")
        return [before, after]

    seed, lost = scorer.start.seed, trained.tally.lost
    return find_members(dealt, plan.turns, plan.rounds, strangers, losses, seed, separation, lost)


def find_members(
    dealt: Dealt,
    turns: Turns,
    rounds: int,
    strangers: Speakers,
    losses: Callable[[Sequence[CheckedUtterance]], Sequence[np.ndarray]],
    seed: int,
    separation: float | None,
    lost: Collection[int],
) -> Membership:
    """An utterance scores high if its loss fell. `losses` gives them before and after training."""
    # Where no update entered the model, those who would have been first stand in.
    trained_on = turns.trained_on(rounds, lost) or turns.trained_on(len(turns.speakers), ())
    members, unused = [], []
    # A model gives away most what it was trained on last.
    for speaker in sorted(list(trained_on)[-_MOST_SPEAKERS:]):
        own, entered = dealt.trainable[speaker], trained_on[speaker]
        untrained = [utterance for i, utterance in enumerate(own) if i not in entered]
        others = [*dealt.held_back[speaker], *untrained][: min(len(entered), _MOST_EACH)]
        members.append([own[i] for i in sorted(entered)][-(len(others) or _MOST_EACH) :])
        unused.append(others)
    shuffled = Dealt.of(strangers[:_MOST_SPEAKERS], seed)
    outsiders = [
        [*a, *b][: len(members[0])]
        for a, b in zip(shuffled.held_back, shuffled.trainable, strict=True)
    ]
    groups = [in_turns(group) for group in (members, unused, outsiders)]
    speech = [utterance for group in groups for utterance in group]
    before, after = losses(speech)
    scores = (before - after) / (abs(before) + abs(after) + 1e-12)
    kind = np.repeat(["member", "unused", "outsider"], list(map(len, groups)))
    speakers = np.array([utterance.speaker for utterance in speech])

    def judged(values: np.ndarray, rows: np.ndarray) -> MembershipScore:
        return judge_membership(
            values[rows], kind[rows] == "member", speakers[rows], seed, separation
        )

    # A speaker's other utterances are the fairest non-members, where there are any.
    utterances = judged(scores, np.flatnonzero(kind != ("outsider" if groups[1] else "unused")))
    known = kind != "unused"
    means = np.array([scores[known & (speakers == speaker)].mean() for speaker in speakers])
    firsts = np.flatnonzero(known)[np.unique(speakers[known], return_index=True)[1]]
    return Membership.of(utterances, judged(means, firsts))
