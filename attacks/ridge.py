"""Class-balanced kernel ridge, calibrated and combined by cross-validation on the shadows.

Ridge scores are linear in the labels. Balancing sits in the labels' coding and in the threshold,
not in sample weights, so one matrix serves every labeling.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from attacks.classifier import Classifier, Refit, Shadows
from attacks.kernel import cosine_kernel
from fedasr.features import Features

_TINY = 1e-20
# Without evidence on the shadows, scores shrink to almost nothing but still rank the targets.
_LEAST_SEPARATION = 0.05
_COVARIANCE_SHRINKAGE = 0.3


class BalancedRidge(Classifier):
    """Scores are log odds for equally likely classes. `alpha` is relative to a unit diagonal."""

    def __init__(self, alpha: float = 0.1) -> None:
        self.alpha = alpha

    def prepare(self, shadows: Shadows, targets: Features) -> "RidgeRefit":
        kernel, to_targets = cosine_kernel(shadows.features, targets)
        inverse = np.linalg.inv(kernel + self.alpha * np.eye(len(kernel)))
        # An unpenalized intercept. Without it, centering would betray each held-out row's label.
        intercept = inverse.sum(0) / inverse.sum()
        dual = inverse - np.outer(inverse.sum(1), intercept)
        held_out = _held_out(dual, shadows.groups)[shadows.like_targets]
        return RidgeRefit(
            (to_targets @ dual + intercept)[None] * kernel.any(),
            held_out[None] * kernel.any(),
            shadows.like_targets,
        )


@dataclass(frozen=True)
class RidgeRefit:
    """For each member of an ensemble, the matrices that take labels to raw scores."""

    targets: np.ndarray
    held_out: np.ndarray
    """Scores each of `like_targets` as if its group had been left out."""
    like_targets: np.ndarray

    def __call__(self, one_hot: np.ndarray) -> np.ndarray:
        coded = one_hot / one_hot.sum(1, keepdims=True)
        coded -= coded.mean(2, keepdims=True)
        scores, held_out = (_apply(matrices, coded) for matrices in (self.targets, self.held_out))
        truth = one_hot[:, self.like_targets]
        weights = (truth / truth.sum(1, keepdims=True)).mean(2)
        threshold = np.einsum("pn,mpnc->mpc", weights, held_out)[:, :, None]
        scores, held_out = scores - threshold, held_out - threshold
        if len(scores) > 1:
            mix = _discriminant(held_out, truth, weights)
            scores, held_out = (np.einsum("pm,mpnc->pnc", mix, s)[None] for s in (scores, held_out))
        return scores[0] * _discriminant(held_out, truth, weights)[:, :, None]


def combine(members: Sequence[Refit]) -> Refit:
    """Stack ridge attacks on the same shadows and targets into one."""
    if len(members) == 1:
        return members[0]
    ridges = [member for member in members if isinstance(member, RidgeRefit)]
    return RidgeRefit(
        np.concatenate([ridge.targets for ridge in ridges]),
        np.concatenate([ridge.held_out for ridge in ridges]),
        ridges[0].like_targets,
    )


def _held_out(dual: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Leave-one-group-out predictions in closed form: a group's residual is Q_gg^-1 (Q y)_g."""
    if len(set(groups)) == 1:
        groups = np.arange(len(groups))
    matrix = np.eye(len(dual))
    for group in np.unique(groups):
        rows = np.flatnonzero(groups == group)
        matrix[rows] -= np.linalg.solve(dual[np.ix_(rows, rows)], dual[rows])
    return matrix


def _apply(matrices: np.ndarray, coded: np.ndarray) -> np.ndarray:
    """(member, row, shadow) on (labeling, shadow, class) gives (member, labeling, row, class)."""
    return np.ascontiguousarray(np.tensordot(matrices, coded, (2, 1)).transpose(0, 2, 1, 3))


def _discriminant(held_out: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weight of each member in the log odds: linear discriminant analysis, kept positive."""
    members, labelings, _, classes = held_out.shape
    root = np.sqrt(weights)[:, :, None]
    ideal = ((truth - 1 / classes) * root).reshape(labelings, -1, 1)
    scores = (held_out * root).reshape(members, labelings, -1).transpose(1, 0, 2)
    slope = (scores @ ideal) / (1 - 1 / classes)
    residual = scores - slope * ideal.transpose(0, 2, 1)
    covariance = residual @ residual.transpose(0, 2, 1) / (classes - 1)
    # A handful of shadows can fit perfectly by luck, which must not read as certainty.
    variance = covariance.diagonal(0, 1, 2) + slope[..., 0] ** 2 / truth.shape[1] / 4 + _TINY
    covariance *= (1 - _COVARIANCE_SHRINKAGE) * (1 - np.eye(members))
    covariance += variance[:, :, None] * np.eye(members)
    least = _LEAST_SEPARATION / np.sqrt(variance) * scores.any(2)
    return np.maximum(np.linalg.solve(covariance, slope)[..., 0], least)
