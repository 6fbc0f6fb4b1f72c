"""Metrics and their intervals. Truth is (labeling, target), and scores add a class axis."""

import numpy as np
import scipy  # It loads its parts when they are used, and reading a result uses none.


def balanced_accuracy(truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """The mean recall over the classes that have targets."""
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
    """Each target's share in the balanced accuracy of one labeling."""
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
