"""The paper's attack: four statistics of each tensor, and the nearest class centroid."""

from collections.abc import Callable

import numpy as np
import torch
from scipy.spatial.distance import cdist

from attacks.classifier import Classifier, ShadowRows
from attacks.featurizer import Featurizer, Stack
from fedasr.hardware.machine import pieces
from fedasr.statistics.permutations import Scorer
from fedasr.storage.store import Features


def summarize(tensors: torch.Tensor) -> torch.Tensor:
    """Each one's mean, deviation, minimum and maximum. In float64: one step hardly moves them."""
    found = []
    for piece in pieces(tensors):
        wide = piece.to(torch.float64, copy=True)
        totals = wide.sum(1), wide.square_().sum(1)
        found.append(torch.stack([*totals, piece.amin(1), piece.amax(1)]))
    sums, squares, lows, highs = torch.stack(found, dim=1)
    mean, mean_square = (each.sum(0) / tensors[0].numel() for each in (sums, squares))
    deviation = (mean_square - mean**2).clamp(min=0).sqrt()
    return torch.stack([mean, deviation, lows.amin(0), highs.amax(0)], dim=1)


class Centroid(Featurizer):
    """This attack reads four statistics of each tensor of W_s, as in section 2.2 of the paper."""

    def featurize_stack(self, stack: Stack) -> torch.Tensor:
        return summarize(stack.after)

    def classifier(self) -> Classifier:
        return NearestCentroid()


class CentroidDelta(Centroid):
    """This attack reads the same statistics of W_s - W_g.

    The paper's abstract calls that the "weight differentials".
    """

    def featurize_stack(self, stack: Stack) -> torch.Tensor:
        return summarize(stack.delta)


Distance = Callable[[np.ndarray, np.ndarray], np.ndarray]


def equation_1(z: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """|z - c| / (|z| |c|) for each row z and each centroid c. The least one names the class."""
    norms = np.outer(np.linalg.norm(z, axis=1), np.linalg.norm(centroids, axis=1))
    return np.divide(cdist(z, centroids), norms, out=np.zeros_like(norms), where=norms > 0)


class NearestCentroid(Classifier):
    def __init__(self, distance: Distance = equation_1) -> None:
        self.distance = distance

    def prepare(self, shadows: ShadowRows, targets: Features) -> Scorer:
        rows = shadows.defended == 0
        values = shadows.features.values[rows].astype(float)

        def refit(one_hot: np.ndarray) -> np.ndarray:
            members = one_hot[:, rows].T
            centroids = values.T @ members / members.sum(1, keepdims=True)
            return -np.stack([self.distance(targets.values, each.T) for each in centroids]).T

        return refit
