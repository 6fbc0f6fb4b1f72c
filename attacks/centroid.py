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
        values = shadows.features.values[rows]

        def refit(one_hot: np.ndarray) -> np.ndarray:
            members = one_hot[:, rows].T
            centroids = values.T @ members / members.sum(1, keepdims=True)
            return -np.stack([self.distance(targets.values, each.T) for each in centroids]).T

        return refit
