"""Metrics and their intervals. Truth is (labeling, target), and scores add a class axis."""

from collections.abc import Iterable, Iterator
from itertools import chain, combinations

import numpy as np
import scipy  # It loads its parts when they are used, and reading a result uses none.
from pydantic import BaseModel


def balanced_accuracy(truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    correct = predicted == truth
    members = [truth == label for label in np.unique(truth[0])]
    return np.mean([(correct & member).sum(1) / member.sum(1) for member in members], axis=0)


def auc(truth: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The mean area under each class's ROC curve against the rest, from the Mann-Whitney U."""
    areas = []
    # With two classes both curves have the same area.
    for label in [1] if scores.shape[2] == 2 else np.unique(truth[0]):
        member = truth == label
        positives, negatives = member.sum(1), (~member).sum(1)
        rank_sum = (scipy.stats.rankdata(scores[:, :, label], axis=1) * member).sum(1)
        areas.append((rank_sum - positives * (positives + 1) / 2) / (positives * negatives))
    return np.mean(areas, axis=0)


def balanced_weights(truth: np.ndarray) -> np.ndarray:
    return 1 / np.bincount(truth)[truth] / len(set(truth))


def effective_size(truth: np.ndarray, speakers: np.ndarray, permuted: np.ndarray) -> float:
    """How many independent trials the targets are worth.

    At most one for each speaker, and fewer where classes are unequal (Kish's formula). In
    cross-validation the targets also train each other's classifiers, which makes their results
    move together; the spread of the `permuted` accuracies measures by how much.
    """
    shares = np.bincount(np.unique(speakers, return_inverse=True)[1], balanced_weights(truth))
    chance = 1 / len(set(truth))
    return 1 / max(float(np.sum(shares**2)), float(permuted.var()) / (chance * (1 - chance)))


def interval(accuracy: float, size: float, level: float = 0.95) -> tuple[float, float]:
    """Clopper-Pearson at an effective size, as Korn and Graubard use it for surveys."""
    hits, misses, tail = accuracy * size, (1 - accuracy) * size, (1 - level) / 2
    low = scipy.special.betaincinv(hits, misses + 1, tail) if hits > 0 else 0.0
    high = scipy.special.betaincinv(hits + 1, misses, 1 - tail) if misses > 0 else 1.0
    return float(low), float(high)


_MOST_A_CLASS = 300
_CALIPER = 0.2
"""How far apart a pair may be, in deviations of the explanation."""

_Pair = tuple[int, int]


class Matched(BaseModel):
    pairs: int
    """Each of these pairs has two targets of different classes. No speaker is in two pairs."""
    accuracy: float | None
    """This is how often the attack says rightly which of a pair is which. Guessing gives 0.5."""
    ci95: tuple[float, float]

    @property
    def holds(self) -> bool:
        return self.ci95[0] > 0.5


def on_matched(
    scores: np.ndarray, explained: np.ndarray, truth: np.ndarray, speakers: np.ndarray
) -> Matched:
    """Scores an attack on pairs of targets that are alike in an explanation.

    `scores` are the attack's, by target and class. `explained` are such scores, or one column. The
    explanation leans each way in equally many pairs, so that reading it closely earns nothing.
    """
    used: set[str] = set()
    wins = []
    for one, other in combinations(np.unique(truth), 2):
        is_column = explained.shape[1] == 1
        values = explained[:, 0] if is_column else explained[:, other] - explained[:, one]
        sides = _some(np.flatnonzero(truth == one)), _some(np.flatnonzero(truth == other))
        ours, theirs = (grid.flatten() for grid in np.meshgrid(*sides))
        gaps = ((values[theirs] - values[ours]) / (values.std() + 1e-12)).round(9)
        close = np.flatnonzero(abs(gaps) <= _CALIPER)
        close = close[abs(gaps[close]).argsort(kind="stable")]
        equal, above, below = (
            _apart(zip(ours[rows], theirs[rows], strict=True), speakers, used)
            for rows in (close[np.sign(gaps[close]) == sign] for sign in (0, 1, -1))
        )
        leans = scores[:, other] - scores[:, one]
        for first, second in chain(equal, chain.from_iterable(zip(above, below, strict=False))):
            wins.append((1 + np.sign(leans[second] - leans[first])) / 2)
    if not wins:
        return Matched(pairs=0, accuracy=None, ci95=(0, 1))
    accuracy = float(np.mean(wins))
    return Matched(pairs=len(wins), accuracy=accuracy, ci95=interval(accuracy, len(wins)))


def _apart(pairs: Iterable[_Pair], speakers: np.ndarray, used: set[str]) -> Iterator[_Pair]:
    for pair in pairs:
        if used.isdisjoint(own := speakers[list(pair)].tolist()):
            used.update(own)
            yield pair


def _some(targets: np.ndarray) -> np.ndarray:
    return targets[:: -(-len(targets) // _MOST_A_CLASS)]
