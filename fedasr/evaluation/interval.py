"""A confidence interval for a cross-validated balanced accuracy."""

import numpy as np
from scipy.special import betaincinv

from fedasr.evaluation.metrics import balanced_weights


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
    low = betaincinv(hits, misses + 1, tail) if hits > 0 else 0.0
    high = betaincinv(hits + 1, misses, 1 - tail) if misses > 0 else 1.0
    return float(low), float(high)
