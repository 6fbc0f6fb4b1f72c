"""Trying attacks on the targets, under the true labels and under permuted ones."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.special import softmax
from sklearn.metrics import roc_curve

from fedasr.evaluation import metrics
from fedasr.evaluation.interval import effective_size, interval
from fedasr.evaluation.permutations import labelings, p_value
from fedasr.evaluation.verdict import Figures, judge
from fedasr.planning.splits import Design
from fedasr.result import AttackResult

FoldScorer = Callable[[np.ndarray], np.ndarray]
"""From one-hot labels of a fold's shadows to scores of its targets, for many labelings."""

_SCORES_AT_ONCE = 2**20
_LOW_RATES = (0.01, 0.05)


@dataclass(frozen=True)
class Contender:
    scorers: Sequence[FoldScorer]
    """One for each fold."""
    doubts: Sequence[str] = field(default_factory=tuple)
    """Why a failure of this attack would not show that nothing leaks."""
    gives_log_odds: bool = False


@dataclass(frozen=True)
class Outcome:
    """A contender's performance under every labeling, the true one first."""

    scores: np.ndarray
    """Under the true labeling, in the order of `Design.targets`."""
    accuracies: np.ndarray
    aucs: np.ndarray


def score(design: Design, scorers: Sequence[FoldScorer], labels: np.ndarray) -> np.ndarray:
    """(labeling, target, class). A scorer is handed its shadows' labels and no others."""
    # In memory the labelings come last, as NumPy is slow along a short last axis.
    one_hot = (np.arange(design.n_classes)[:, None, None] == labels.T).astype(float, order="C")
    by_fold = zip(design.folds, scorers, strict=True)
    scores = np.hstack([scorer(one_hot[:, fold.shadows].T).T for fold, scorer in by_fold])
    return (scores - scores.mean(0)).T


def point_estimate(design: Design, scorers: Sequence[FoldScorer]) -> float:
    """The balanced accuracy alone, for studies that need no verdict."""
    labels = design.labels[None]
    predicted = score(design, scorers, labels).argmax(2)
    return float(metrics.balanced_accuracy(labels[:, design.targets], predicted)[0])


class Trial:
    def __init__(
        self, design: Design, classes: Sequence[str], permutations: int, seed: int
    ) -> None:
        self.design, self.classes = design, classes
        self._labelings = labelings(design, permutations, seed)
        self.truth = design.labels[design.targets]
        self.speakers = design.speakers[design.targets]
        self.chance = 1 / len(set(self.truth))

    def run(
        self, contenders: Mapping[str, Contender]
    ) -> tuple[dict[str, AttackResult], dict[str, np.ndarray]]:
        """Results and scores. Each p-value is against the best of all these contenders."""
        outcomes = {name: self._outcome(contender) for name, contender in contenders.items()}
        best_accuracies = np.max([outcome.accuracies for outcome in outcomes.values()], axis=0)
        best_aucs = np.max([outcome.aucs for outcome in outcomes.values()], axis=0)
        results = {
            name: self._result(contenders[name], outcome, best_accuracies, best_aucs)
            for name, outcome in outcomes.items()
        }
        return results, {name: outcome.scores for name, outcome in outcomes.items()}

    def _outcome(self, contender: Contender) -> Outcome:
        design, accuracies, aucs = self.design, [], []
        step = max(_SCORES_AT_ONCE // (len(design.labels) * design.n_classes), 1)
        for start in range(0, len(self._labelings), step):
            labels = self._labelings[start : start + step]
            scores, truth = score(design, contender.scorers, labels), labels[:, design.targets]
            accuracies.append(metrics.balanced_accuracy(truth, scores.argmax(2)))
            aucs.append(metrics.auc(truth, scores))
            if start == 0:
                true_scores = scores[0].copy()
        return Outcome(true_scores, np.concatenate(accuracies), np.concatenate(aucs))

    def _result(
        self, contender: Contender, outcome: Outcome, accuracies: np.ndarray, aucs: np.ndarray
    ) -> AttackResult:
        predicted = outcome.scores.argmax(1)
        figures = Figures(
            balanced_accuracy=float(outcome.accuracies[0]),
            chance=self.chance,
            p_value=p_value(outcome.accuracies[0], accuracies),
            auc=float(outcome.aucs[0]),
            auc_p_value=p_value(outcome.aucs[0], aucs),
            effective_size=effective_size(self.truth, self.speakers, outcome.accuracies[1:]),
            speakers=len(set(self.speakers)),
            classes_predicted=len(set(predicted)),
        )
        verdict, causes = judge(figures, contender.doubts)
        correct, classes = predicted == self.truth, np.eye(len(self.classes), dtype=int)
        fold_ends = np.cumsum([len(fold.targets) for fold in self.design.folds])
        roc = self._roc(outcome.scores)
        return AttackResult(
            accuracy=correct.mean(),
            balanced_accuracy=figures.balanced_accuracy,
            auc=figures.auc,
            ci95=interval(figures.balanced_accuracy, figures.effective_size),
            p_value=figures.p_value,
            verdict=verdict,
            causes=causes,
            confusion=(classes[self.truth].T @ classes[predicted]).tolist(),
            fold_accuracies=[fold.mean() for fold in np.split(correct, fold_ends[:-1])],
            roc=roc,
            tpr_at_fpr=self._low_rates(roc),
            brier=self._brier(outcome.scores) if contender.gives_log_odds else None,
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
