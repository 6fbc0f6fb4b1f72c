"""The permutation test: attacks are scored under the true labels, and under shuffled ones."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

import numpy as np
from scipy.special import softmax
from sklearn.metrics import roc_curve

from fedasr.statistics import metrics
from fedasr.statistics.metrics import effective_size, interval
from fedasr.statistics.splits import Fold, Split, majority
from fedasr.statistics.verdict import AttackResult, Evidence, Statistics, judge
from fedasr.storage.digests import digest, speaker_order


def labelings(split: Split, labels: np.ndarray, permutations: int, seed: int) -> np.ndarray:
    """One row for each labeling of the samples. Row 0 is the true one.

    A speaker with several labels shuffles its own. One with a usual label also swaps that with
    others of its block: swaps across folds that were stratified on the true labels raise false
    alarms. Its exceptions stay exceptions.
    """
    generator = np.random.default_rng(seed)
    rows = np.tile(labels, (permutations + 1, 1))
    for block in np.unique(split.blocks):
        members = np.flatnonzero(split.blocks == block)
        # In order of first appearance, so that renaming the speakers changes nothing.
        speakers = dict.fromkeys(split.speakers[members].tolist())
        swapping = []
        for samples in (members[split.speakers[members] == speaker] for speaker in speakers):
            if len(set(labels[samples])) > 1:
                rows[1:, samples] = generator.permuted(rows[1:, samples], axis=1)
            if (usual := majority(labels[samples])) is not None:
                swapping.append((samples, usual))
        usuals = np.tile([usual for _, usual in swapping], (permutations, 1))
        swapped = generator.permuted(usuals, axis=1)
        for column, (samples, usual) in enumerate(swapping):
            own, new = rows[1:, samples], swapped[:, [column]]
            rows[1:, samples] = np.where(own == usual, new, np.where(own == new, usual, own))
    return rows


def p_value(observed: float, statistics: np.ndarray) -> float:
    """The share of labelings, the true one among them, that do at least as well."""
    return float(np.mean(statistics >= observed - 1e-9))


Scorer = Callable[[np.ndarray], np.ndarray]
"""From shadows' one-hot labels (labeling, shadow, class) to scores (labeling, target, class)."""

_Name = TypeVar("_Name")
# So many scores stay in a cache. With fewer labelings, a product would wait for its matrix.
_SCORES_AT_ONCE, _LEAST_AT_ONCE = 2**17, 125
_LOW_RATES = (0.01, 0.05)
_SHADOW_COUNTS = (2, 4, 8, 16, 32)
# A fit takes the cube of its shadows, and the study of layers takes a fit for each.
MOST_STUDIED = 1000


@dataclass(frozen=True)
class Attacker:
    """An attacker holds how one attack did under every labeling, the true one first."""

    scores: np.ndarray
    """Under the true labeling, in the order of `Split.targets`."""
    accuracies: np.ndarray
    aucs: np.ndarray
    is_finite: bool
    varies: bool = True
    gives_log_odds: bool = False
    may_be_blind: bool = False
    """Its shadows are unlike the targets, so it is no cause for doubt if it cannot guess."""
    by_layer: dict[str, float] = field(default_factory=dict)
    by_shadows: dict[int, float] = field(default_factory=dict)


class Tally:
    """A tally adds up the targets' scores under each labeling, so no classifier has to be kept."""

    def __init__(self, split: Split, labelings: np.ndarray) -> None:
        # In memory the labelings come last, as NumPy is slow along a short last axis.
        self.split, self._labels = split, labelings.T
        self._ends = np.cumsum([len(fold.targets) for fold in split.folds])
        self._classes = np.arange(int(labelings[0].max()) + 1, dtype=labelings.dtype)
        self._scores = np.zeros((len(self._classes), self._ends[-1], len(labelings)), np.float32)
        step = max(_SCORES_AT_ONCE // (len(split.speakers) * len(self._classes)), _LEAST_AT_ONCE)
        self._chunks = [slice(start, start + step) for start in range(0, len(labelings), step)]

    def add(self, number: int, scorer: Scorer) -> None:
        """The scorer of this fold is handed its shadows' labels and no others."""
        fold, end = self.split.folds[number], self._ends[number]
        for chunk in self._chunks:
            one_hot = self._classes[:, None, None] == self._labels[fold.shadows, chunk]
            scores = scorer(one_hot.astype(np.float32, order="C").T).T
            self._scores[:, end - len(fold.targets) : end, chunk] += scores - scores.mean(0)

    def accuracy(self) -> float:
        return float(self.attacker().accuracies[0])

    def attacker(self) -> Attacker:
        accuracies, aucs, targets = [], [], self.split.targets
        is_finite = bool(np.isfinite(self._scores).all())
        if not is_finite:
            # They would spoil the other attacks' p-values too.
            self._scores[:] = 0
        for chunk in self._chunks:
            truth, scores = self._labels[targets, chunk].T, self._scores[:, :, chunk].T
            accuracies.append(metrics.balanced_accuracy(truth, scores.argmax(2)))
            aucs.append(metrics.auc(truth, scores.astype(float)))
        true_scores = self._scores[:, :, 0].T.astype(float)
        return Attacker(true_scores, np.concatenate(accuracies), np.concatenate(aucs), is_finite)


class PermutationTest:
    """This test judges attacks by their scores under the true labels and under shuffled ones.

    An attack hands a `tally` its scorers, which are told the labels of their shadows, fold by fold.
    """

    def __init__(
        self, split: Split, labels: np.ndarray, classes: Sequence[str], permutations: int, seed: int
    ) -> None:
        self.split, self.labels, self.classes, self._seed = split, labels, classes, seed
        compact = labels.astype(np.min_scalar_type(labels.max()))
        self._labelings = np.asfortranarray(labelings(split, compact, permutations, seed))
        self.truth = labels[split.targets]
        self.speakers = split.speakers[split.targets]
        self.chance = 1 / len(set(self.truth))

    def run(
        self, attackers: Mapping[_Name, Attacker], evidence: Evidence, bound: float | None = None
    ) -> dict[_Name, AttackResult]:
        """Each p-value is against the best of all these attackers.

        What they score above a proven `bound` is luck, and does not count toward a verdict.
        """
        accuracies = np.max([attacker.accuracies for attacker in attackers.values()], axis=0)
        aucs = np.max([attacker.aucs for attacker in attackers.values()], axis=0)
        results = {}
        for name, attacker in attackers.items():
            statistics = Statistics(
                score=float(attacker.accuracies[0]),
                chance=self.chance,
                p_value=p_value(min(attacker.accuracies[0], bound or 1), accuracies),
                auc=float(attacker.aucs[0]),
                auc_p_value=p_value(attacker.aucs[0], aucs),
                effective_size=effective_size(self.truth, self.speakers, attacker.accuracies[1:]),
                speakers=len(set(self.speakers)),
                is_finite=attacker.is_finite,
                varies=attacker.varies and bool(np.ptp(attacker.scores, axis=0).any()),
                is_one_class=len(set(attacker.scores.argmax(1))) < 2 and not attacker.may_be_blind,
                bound=bound or 1,
            )
            results[name] = self._result(attacker, statistics, accuracies, evidence)
        return results

    @property
    def identity(self) -> str:
        arrays = [self.labels, self.split.speakers, self.split.blocks]
        arrays += [side for fold in self.split.folds for side in (fold.shadows, fold.targets)]
        return digest([a.tolist() for a in arrays], self.classes, len(self._labelings), self._seed)

    def tally(self, study: Split | None = None) -> Tally:
        """Under all permutations, or for a study under the true labels alone."""
        return Tally(study, self.labels[None]) if study else Tally(self.split, self._labelings)

    def with_fewer_shadows(self) -> dict[int, Split]:
        places, folds = self._places, self.split.folds
        queues = [[np.unique(places[some]) for some in self._by_class(fold)] for fold in folds]
        smaller = {}
        for count in _SHADOW_COUNTS:
            if count < min(len(queue) for by_class in queues for queue in by_class):
                kept = [[queue[:count] for queue in by_class] for by_class in queues]
                thinned = tuple(
                    Fold(fold.shadows[np.isin(places[fold.shadows], some)], fold.targets)
                    for fold, some in zip(folds, kept, strict=True)
                )
                smaller[count] = replace(self.split, folds=thinned)
        return smaller

    def for_layers(self) -> Split:
        def thinned(fold: Fold) -> Fold:
            if len(fold.shadows) <= MOST_STUDIED:
                return fold
            count = max(MOST_STUDIED // len(self.classes), 1)
            # Evenly spaced, so that as many speakers as possible are among them.
            queues = (some[self._places[some].argsort()] for some in self._by_class(fold))
            kept = [queue[:: math.ceil(len(queue) / count)] for queue in queues]
            return Fold(np.sort(np.concatenate(kept)), fold.targets)

        return replace(self.split, folds=tuple(map(thinned, self.split.folds)))

    def _by_class(self, fold: Fold) -> list[np.ndarray]:
        return [fold.shadows[self.labels[fold.shadows] == c] for c in range(len(self.classes))]

    @cached_property
    def _places(self) -> np.ndarray:
        queue = speaker_order(self.split.speakers, self._seed)
        places = {speaker: place for place, speaker in enumerate(queue)}
        return np.array([places[speaker] for speaker in self.split.speakers])

    def _result(
        self, attacker: Attacker, statistics: Statistics, accuracies: np.ndarray, evidence: Evidence
    ) -> AttackResult:
        predicted = attacker.scores.argmax(1)
        correct, classes = predicted == self.truth, np.eye(len(self.classes), dtype=int)
        fold_ends = np.cumsum([len(fold.targets) for fold in self.split.folds])
        roc = self._roc(attacker.scores)
        return AttackResult(
            accuracy=correct.mean(),
            balanced_accuracy=statistics.score,
            auc=statistics.auc,
            ci95=interval(statistics.score, statistics.effective_size),
            p_value=p_value(statistics.score, accuracies),
            **judge(statistics, evidence)._asdict(),
            confusion=(classes[self.truth].T @ classes[predicted]).tolist(),
            fold_accuracies=[fold.mean() for fold in np.split(correct, fold_ends[:-1])],
            roc=roc,
            tpr_at_fpr=self._low_rates(roc),
            brier=self._brier(attacker.scores) if attacker.gives_log_odds else None,
            by_layer=attacker.by_layer,
            by_shadows=attacker.by_shadows,
        )

    def _roc(self, scores: np.ndarray) -> dict[str, list[tuple[float, float]]]:
        curves = {}
        for label in [1] if len(self.classes) == 2 else np.unique(self.truth):
            false, true, _ = roc_curve(self.truth == label, scores[:, label])
            curves[self.classes[label]] = list(zip(false.round(4), true.round(4), strict=True))
        return curves

    def _low_rates(self, roc: Mapping[str, list[tuple[float, float]]]) -> dict[str, float]:
        if len(self.classes) != 2:
            return {}
        negatives = len(set(self.speakers[self.truth == 0]))
        return {
            str(rate): max(true for false, true in roc[self.classes[1]] if false <= rate)
            for rate in _LOW_RATES
            if negatives * rate >= 1
        }

    def _brier(self, scores: np.ndarray) -> float:
        """Halved, so that two classes give the usual score and guessing gives 0.25."""
        errors = (softmax(scores, axis=1) - np.eye(len(self.classes))[self.truth]) ** 2
        return float(errors.sum(1) @ metrics.balanced_weights(self.truth) / 2)
