"""Dividing speakers into shadows and targets. No speaker is ever on both sides."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedasr.planning.selection import speaker_order


@dataclass(frozen=True)
class Fold:
    shadows: np.ndarray
    targets: np.ndarray
    """Both hold indices of samples."""


@dataclass(frozen=True)
class Design:
    """The samples of an audit as the statistics see them."""

    labels: np.ndarray
    """An index into the classes, for each sample."""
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

    @property
    def n_classes(self) -> int:
        return int(self.labels.max()) + 1

    def flaw(self) -> str | None:
        """Why no attack could be scored on this design, if that is so."""
        if not self.folds or len(set(self.labels[self.targets])) < 2:
            return "the targets are of fewer than two classes"
        if any(len(set(self.labels[fold.shadows])) < self.n_classes for fold in self.folds):
            return "a fold lacks shadows of some class"
        return None

    def without(self, samples: Sequence[int]) -> "Design":
        """A fold that is left without targets goes too."""
        folds = (
            Fold(np.setdiff1d(fold.shadows, samples), np.setdiff1d(fold.targets, samples))
            for fold in self.folds
        )
        # Permutations must not hand a label to a sample that is gone.
        blocks = self.blocks.copy()
        blocks[list(samples)] = -1
        return replace(self, folds=tuple(f for f in folds if len(f.targets)), blocks=blocks)


def k_fold(labels: np.ndarray, speakers: np.ndarray, folds: int, seed: int) -> Design:
    """Stratified, with no more folds than the smallest class has speakers."""
    folds = min(folds, *(len(set(speakers[labels == label])) for label in set(labels)))
    dealt = [speaker for group in _strata(labels, speakers, seed).values() for speaker in group]
    fold_of = {speaker: position % folds for position, speaker in enumerate(dealt)}
    blocks = np.array([fold_of[speaker] for speaker in speakers])
    return Design(labels, speakers, tuple(_fold(blocks == k) for k in range(folds)), blocks)


def leave_one_speaker_out(labels: np.ndarray, speakers: np.ndarray) -> Design:
    folds = tuple(_fold(speakers == speaker) for speaker in np.unique(speakers))
    # These folds owe nothing to the labels, so all samples form one block.
    return Design(labels, speakers, folds, np.zeros(len(labels), int))


def hold_out(
    labels: np.ndarray,
    speakers: np.ndarray,
    share: float,
    seed: int,
    shadows_per_class: int | None = None,
    shadow_only: Collection[int] = (),
) -> Design:
    targets = []
    for stratum, group in _strata(labels, speakers, seed).items():
        if not set(stratum) & set(shadow_only):
            by_share = max(min(round((1 - share) * len(group)), len(group) - 1), 1)
            targets += group[shadows_per_class or by_share :]
    return given_sides(labels, speakers, np.isin(speakers, targets))


def given_sides(labels: np.ndarray, speakers: np.ndarray, is_target: np.ndarray) -> Design:
    return Design(labels, speakers, (_fold(is_target),), is_target.astype(int))


def _fold(is_target: np.ndarray) -> Fold:
    return Fold(np.flatnonzero(~is_target), np.flatnonzero(is_target))


def _strata(
    labels: np.ndarray, speakers: np.ndarray, seed: int
) -> dict[tuple[int, ...], list[str]]:
    """Shuffled speakers, grouped by the classes that they appear in."""
    classes_of = defaultdict(set)
    for speaker, label in zip(speakers.tolist(), labels.tolist(), strict=True):
        classes_of[speaker].add(label)
    strata = defaultdict(list)
    for speaker in speaker_order(classes_of, seed):
        strata[tuple(sorted(classes_of[speaker]))].append(speaker)
    # Not in the order of the classes: the folds must not depend on how those were listed.
    return dict(strata)
