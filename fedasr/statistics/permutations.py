"""The permutation test: attacks are scored under the true labels, and under shuffled ones."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
from scipy.special import softmax
from sklearn.metrics import roc_curve

from fedasr.result import AttackResult
from fedasr.statistics import metrics
from fedasr.statistics.metrics import effective_size, interval
from fedasr.statistics.splits import Split, majority
from fedasr.statistics.verdict import AttackStatistics, judge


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
_SCORES_AT_ONCE = 2**20
_LOW_RATES = (0.01, 0.05)


@dataclass(frozen=True)
class Attacker:
    """An attack with its shadows, ready to be told their labels."""

    scorers: Sequence[Scorer]
    """One for each fold."""
    doubts: Sequence[str] = field(default_factory=tuple)
    """Why a failure of this attack would not show that nothing leaks."""
    gives_log_odds: bool = False
    may_be_blind: bool = False
    """Its shadows are unlike the targets, so it is no cause for doubt if it cannot guess."""
    by_layer: dict[str, float] = field(default_factory=dict)
    by_shadows: dict[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class _Performance:
    """An attacker's performance under every labeling, the true one first."""

    scores: np.ndarray
    """Under the true labeling, in the order of `Split.targets`."""
    accuracies: np.ndarray
    aucs: np.ndarray


def score(split: Split, scorers: Sequence[Scorer], labels: np.ndarray) -> np.ndarray:
    """(labeling, target, class). A scorer is handed its shadows' labels and no others."""
    # In memory the labelings come last, as NumPy is slow along a short last axis.
    one_hot = (np.arange(labels.max() + 1)[:, None, None] == labels.T).astype(float, order="C")
    by_fold = zip(split.folds, scorers, strict=True)
    scores = np.hstack([scorer(one_hot[:, fold.shadows].T).T for fold, scorer in by_fold])
    return (scores - scores.mean(0)).T


def point_estimate(split: Split, scorers: Sequence[Scorer], labels: np.ndarray) -> float:
    """The balanced accuracy alone, for studies that need no verdict."""
    labels = labels[None]
    predicted = score(split, scorers, labels).argmax(2)
    return float(metrics.balanced_accuracy(labels[:, split.targets], predicted)[0])


class PermutationTest:
    def __init__(
        self, split: Split, labels: np.ndarray, classes: Sequence[str], permutations: int, seed: int
    ) -> None:
        self.split, self.classes = split, classes
        self._labelings = labelings(split, labels, permutations, seed)
        self.truth = labels[split.targets]
        self.speakers = split.speakers[split.targets]
        self.chance = 1 / len(set(self.truth))

    def run(
        self, attackers: Mapping[_Name, Attacker], bound: float | None = None
    ) -> tuple[dict[_Name, AttackResult], dict[_Name, np.ndarray]]:
        """Results and scores. Each p-value is against the best of all these attackers.

        What they score above a proven `bound` is luck, and does not count toward a verdict.
        """
        outcomes = {name: self._outcome(attacker) for name, attacker in attackers.items()}
        best_accuracies = np.max([outcome.accuracies for outcome in outcomes.values()], axis=0)
        best_aucs = np.max([outcome.aucs for outcome in outcomes.values()], axis=0)
        results = {
            name: self._result(attackers[name], outcome, best_accuracies, best_aucs, bound or 1)
            for name, outcome in outcomes.items()
        }
        return results, {name: outcome.scores for name, outcome in outcomes.items()}

    def _outcome(self, attacker: Attacker) -> _Performance:
        split, accuracies, aucs = self.split, [], []
        step = max(_SCORES_AT_ONCE // (len(split.speakers) * len(self.classes)), 1)
        for start in range(0, len(self._labelings), step):
            labels = self._labelings[start : start + step]
            scores, truth = score(split, attacker.scorers, labels), labels[:, split.targets]
            accuracies.append(metrics.balanced_accuracy(truth, scores.argmax(2)))
            aucs.append(metrics.auc(truth, scores))
            if start == 0:
                true_scores = scores[0].copy()
        return _Performance(true_scores, np.concatenate(accuracies), np.concatenate(aucs))

    def _result(
        self,
        attacker: Attacker,
        outcome: _Performance,
        accuracies: np.ndarray,
        aucs: np.ndarray,
        bound: float,
    ) -> AttackResult:
        predicted = outcome.scores.argmax(1)
        statistics = AttackStatistics(
            balanced_accuracy=float(outcome.accuracies[0]),
            chance=self.chance,
            p_value=p_value(min(outcome.accuracies[0], bound), accuracies),
            auc=float(outcome.aucs[0]),
            auc_p_value=p_value(outcome.aucs[0], aucs),
            effective_size=effective_size(self.truth, self.speakers, outcome.accuracies[1:]),
            speakers=len(set(self.speakers)),
            is_blind=len(set(predicted)) < 2 and not attacker.may_be_blind,
            bound=bound,
        )
        verdict, causes = judge(statistics, attacker.doubts)
        correct, classes = predicted == self.truth, np.eye(len(self.classes), dtype=int)
        fold_ends = np.cumsum([len(fold.targets) for fold in self.split.folds])
        roc = self._roc(outcome.scores)
        return AttackResult(
            accuracy=correct.mean(),
            balanced_accuracy=statistics.balanced_accuracy,
            auc=statistics.auc,
            ci95=interval(statistics.balanced_accuracy, statistics.effective_size),
            p_value=p_value(statistics.balanced_accuracy, accuracies),
            verdict=verdict,
            causes=causes,
            confusion=(classes[self.truth].T @ classes[predicted]).tolist(),
            fold_accuracies=[fold.mean() for fold in np.split(correct, fold_ends[:-1])],
            roc=roc,
            tpr_at_fpr=self._low_rates(roc),
            brier=self._brier(outcome.scores) if attacker.gives_log_odds else None,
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
