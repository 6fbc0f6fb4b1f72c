"""Nearest-centroid classification, with the paper's distance."""

from collections.abc import Callable

import numpy as np
from scipy.spatial.distance import cdist

from attacks.classifier import Classifier, Refit, Shadows
from fedasr.features import Features

Distance = Callable[[np.ndarray, np.ndarray], np.ndarray]


def equation_1(z: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """|z - c| / (|z| |c|) for each row z and each centroid c. The least one names the class."""
    norms = np.outer(np.linalg.norm(z, axis=1), np.linalg.norm(centroids, axis=1))
    return np.divide(cdist(z, centroids), norms, out=np.zeros_like(norms), where=norms > 0)


class NearestCentroid(Classifier):
    def __init__(self, distance: Distance = equation_1) -> None:
        self.distance = distance

    def prepare(self, shadows: Shadows, targets: Features) -> Refit:
        rows = shadows.like_targets

        def refit(one_hot: np.ndarray) -> np.ndarray:
            members = one_hot[:, rows].transpose(0, 2, 1)
            weights = (members / members.sum(2, keepdims=True)).reshape(-1, members.shape[2])
            distances = self.distance(targets.values, weights @ shadows.features.values[rows])
            return -distances.reshape(len(distances), *members.shape[:2]).transpose(1, 0, 2)

        return refit
