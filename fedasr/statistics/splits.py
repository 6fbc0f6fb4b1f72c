"""Dividing speakers into shadows and targets. No speaker is ever on both sides."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedasr.storage.digests import digest, speaker_order


@dataclass(frozen=True)
class Fold:
    shadows: np.ndarray
    targets: np.ndarray
    """Both hold indices of samples."""


@dataclass(frozen=True)
class Split:
    """A split says which samples are shadows and which are targets. It holds no label."""

    speakers: np.ndarray
    folds: tuple[Fold, ...]
    blocks: np.ndarray
    """Labels were free to fall otherwise only among samples of one block."""

    @property
    def targets(self) -> np.ndarray:
        return np.concatenate([fold.targets for fold in self.folds])

    @property
    def shadows(self) -> np.ndarray:
        return np.unique(np.concatenate([fold.shadows for fold in self.folds]))

    def within(self, groups: np.ndarray) -> "Split":
        """Labels are then shuffled only among samples with the same number in `groups`."""
        return replace(self, blocks=self.blocks * (groups.max() + 1) + groups)

    def without(self, samples: Sequence[int]) -> "Split":
        folds = (
            Fold(np.setdiff1d(fold.shadows, samples), np.setdiff1d(fold.targets, samples))
            for fold in self.folds
        )
        # Permutations must not hand a label to a sample that is gone.
        blocks = self.blocks.copy()
        blocks[list(samples)] = -1
        return replace(self, folds=tuple(f for f in folds if len(f.targets)), blocks=blocks)


def k_fold(labels: np.ndarray, speakers: np.ndarray, folds: int, seed: int) -> Split:
    """Stratified, with no more folds than the smallest class has speakers."""
    folds = min(folds, *(len(set(speakers[labels == label])) for label in set(labels)))
    by_majority = defaultdict(list)
    for stratum, group in _strata(labels, speakers, seed).items():
        for speaker in group:
            by_majority[stratum, majority(labels[speakers == speaker])].append(speaker)
    dealt = [speaker for group in by_majority.values() for speaker in group]
    fold_of = {speaker: position % folds for position, speaker in enumerate(dealt)}
    blocks = np.array([fold_of[speaker] for speaker in speakers])
    return Split(speakers, tuple(_fold(blocks == k) for k in range(folds)), blocks)


def majority(labels: np.ndarray) -> int | None:
    counts = np.bincount(labels)
    return int(counts.argmax()) if np.sum(counts == counts.max()) == 1 else None


def leave_one_speaker_out(speakers: np.ndarray) -> Split:
    folds = tuple(_fold(speakers == speaker) for speaker in np.unique(speakers))
    # These folds owe nothing to the labels, so all samples form one block.
    return Split(speakers, folds, np.zeros(len(speakers), int))


def hold_out(
    labels: np.ndarray,
    speakers: np.ndarray,
    share: float,
    seed: int,
    shadows_per_class: int | None = None,
    shadow_only: Collection[int] = (),
) -> Split:
    targets = []
    for stratum, group in _strata(labels, speakers, seed).items():
        if not set(stratum) & set(shadow_only):
            by_share = max(min(round((1 - share) * len(group)), len(group) - 1), 1)
            targets += group[shadows_per_class or by_share :]
    return given_sides(speakers, np.isin(speakers, targets))


def given_sides(speakers: np.ndarray, is_target: np.ndarray) -> Split:
    return Split(speakers, (_fold(is_target),), is_target.astype(int))


def everyone_a_target(speakers: np.ndarray) -> Split:
    """Nothing is fitted. All count as shadows only so that the ceiling has clean updates."""
    everyone = np.arange(len(speakers))
    return Split(speakers, (Fold(everyone, everyone),), 0 * everyone)


def _fold(is_target: np.ndarray) -> Fold:
    return Fold(np.flatnonzero(~is_target), np.flatnonzero(is_target))


def _strata(
    labels: np.ndarray, speakers: np.ndarray, seed: int
) -> dict[tuple[int, ...], list[str]]:
    classes_of = defaultdict(set)
    for speaker, label in zip(speakers.tolist(), labels.tolist(), strict=True):
        classes_of[speaker].add(label)
    strata = defaultdict(list)
    for speaker in speaker_order(classes_of, seed):
        strata[tuple(sorted(classes_of[speaker]))].append(speaker)
    # Not in the order of the classes: the folds must not depend on how those were listed.
    return dict(strata)


def draw_cohorts(split: Split, size: int, seed: int, round_: int) -> list[list[int]]:
    """Anew each round, and within a block, so that none holds both shadows and targets.

    Each sample is in exactly one: sums that share members share noise, which then cancels. Those
    left over join other cohorts, so that nobody hides in a smaller crowd.
    """
    cohorts = []
    for block in np.unique(split.blocks):
        turns, seen = defaultdict(list), Counter[str]()
        for sample in np.flatnonzero(split.blocks == block).tolist():
            speaker = str(split.speakers[sample])
            # A speaker's second update has other mates than its first.
            turn = [seen[speaker]] if seen[speaker] else []
            turns[seen[speaker]].append((digest(seed, round_, speaker, *turn), sample))
            seen[speaker] += 1
        drawn: list[list[int]] = []
        for places in turns.values():
            queue = [sample for _, sample in sorted(places)]
            count = len(queue) // size if drawn else max(len(queue) // size, 1)
            drawn += [queue[first::count] for first in range(count)]
            for sample in () if count else queue:
                own = split.speakers[sample]
                min(drawn, key=lambda c: (own in split.speakers[c], len(c))).append(sample)
        cohorts += drawn
    return cohorts


Rows = Sequence[tuple[int, str]]
"""Samples, each with the key of an update that stands for it."""


@dataclass(frozen=True)
class Observations:
    """Observations are the updates that the server has of one round.

    A target's scores add up over all of its updates.
    """

    targets: Rows
    shadows: Sequence[Rows]
    """By the defenses that they went through, those nearest the targets' first."""
    like_targets: bool = True
    """Whether those are the targets' own defenses."""

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for rows in (self.targets, *self.shadows) for _, key in rows))

    @cached_property
    def row_of(self) -> dict[str, int]:
        return {key: row for row, key in enumerate(self.keys)}
