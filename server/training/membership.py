"""Whose speech trained a model? The attacker has the first and the last W_g, and the recordings."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from fedasr.corpora.audio import read_audio
from fedasr.errors import UnusableUtterance
from fedasr.models.model import Model
from fedasr.planning.held_out import Speakers, Turns
from fedasr.planning.plan import CheckedUtterance, in_turns
from fedasr.progress import Progress
from fedasr.results.training import Membership
from fedasr.statistics.membership import MembershipScore, judge_membership
from fedasr.storage.digests import digest
from fedasr.training.global_model import GlobalModel
from fedasr.training.local_training import LocalTraining
from fedasr.training.loop import train
from server.federation.uploads import Conditions

_HELD_BACK = 0.2
_MOST_SPEAKERS, _MOST_EACH = 50, 2
"""Of the members and of the others, so many speakers are scored, on so many utterances a kind."""


@dataclass(frozen=True)
class Dealt:
    """This divides each speaker's utterances into those that may train and those held back.

    They are dealt in a random order, so that what is never trained on is random.
    """

    trainable: Speakers
    held_back: Speakers

    @classmethod
    def of(cls, speakers: Speakers, seed: int) -> "Dealt":
        dealt = [sorted(own, key=lambda u: digest(seed, u.recording.digest)) for own in speakers]
        ends = [len(own) - (len(own) > 1) * max(round(_HELD_BACK * len(own)), 1) for own in dealt]
        pairs = list(zip(dealt, ends, strict=True))
        return cls([own[:end] for own, end in pairs], [own[end:] for own, end in pairs])


def losses_of(
    weights: GlobalModel,
    model: Model,
    start: Conditions,
    speech: Sequence[CheckedUtterance],
    progress: Progress,
) -> np.ndarray:
    """Of each utterance under these weights, or NaN where it has none."""
    network, hardware = start.for_scoring(model, weights)
    scoring, losses = LocalTraining(steps=0, mode="eval"), np.full(len(speech), np.nan)
    for done, utterance in enumerate(speech):
        progress(done, len(speech), "testing membership")
        example = model.example(read_audio(utterance).at_rate(model.sample_rate), utterance.text)
        with suppress(UnusableUtterance):
            losses[done] = train(model, network, [example], scoring, hardware, 0)
    return losses


def find_members(
    dealt: Dealt,
    turns: Turns,
    rounds: int,
    strangers: Speakers,
    losses: Callable[[Sequence[CheckedUtterance]], Sequence[np.ndarray]],
    seed: int,
    separation: float | None,
) -> Membership:
    """An utterance scores high if its loss fell. `losses` gives them before and after training."""
    # Without any round, those who would have been first stand in.
    rounds = rounds or turns.most_updates(1) * len(turns.speakers)
    used, members, unused = turns.used(rounds), [], []
    # A model gives away most what it was trained on last.
    for speaker in sorted(turns.latest(rounds)[:_MOST_SPEAKERS]):
        if count := used[speaker]:
            own = dealt.trainable[speaker]
            others = [*dealt.held_back[speaker], *own[count:]][: min(count, _MOST_EACH)]
            members.append(own[:count][-(len(others) or _MOST_EACH) :])
            unused.append(others)
    shuffled = Dealt.of(strangers[:_MOST_SPEAKERS], seed)
    outsiders = [
        [*a, *b][: len(members[0])]
        for a, b in zip(shuffled.held_back, shuffled.trainable, strict=True)
    ]
    groups = [in_turns(group) for group in (members, unused, outsiders)]
    speech = [utterance for group in groups for utterance in group]
    before, after = losses(speech)
    scores = np.nan_to_num((before - after) / (abs(before) + abs(after) + 1e-12))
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
