"""Class-balanced kernel ridge, calibrated and combined by cross-validation on the shadows.

Ridge scores are linear in the labels. Balancing sits in the labels' coding and in the threshold,
not in sample weights, so one matrix serves every labeling.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from attacks.classifier import Classifier, Shadows, Variants
from attacks.similarities import Similarities
from fedasr.features import Features
from fedasr.models.layout import Layout
from fedasr.statistics.permutations import Scorer

_TINY = 1e-20
# Without evidence on the shadows, scores shrink to almost nothing but still rank the targets.
_LEAST_SEPARATION = 0.05
_COVARIANCE_SHRINKAGE = 0.3


class BalancedRidge(Classifier):
    """Scores are log odds for equally likely classes. `alpha` is relative to a unit diagonal."""

    def __init__(self, alpha: float = 0.1) -> None:
        self.alpha = alpha

    def prepare(self, shadows: Shadows, targets: Features) -> Scorer:
        return self.variants(shadows, targets, Layout())(None, np.arange(len(shadows.groups)))

    def variants(self, shadows: Shadows, targets: Features, layout: Layout) -> Variants:
        similarities = Similarities(shadows.features, targets, layout, self.standardizes)

        def variant(layer: str | None, rows: np.ndarray) -> Scorer:
            kernel, to_targets = similarities.cosines(layer)
            kernel, calibrating = kernel[np.ix_(rows, rows)], shadows.channels[rows] == 0
            fit = self._fit if shadows.like_targets else self._fit_across_channels
            return fit(kernel, to_targets[:, rows], shadows.groups[rows], calibrating)

        return variant

    def _fit(
        self, kernel: np.ndarray, targets: np.ndarray, groups: np.ndarray, calibrating: np.ndarray
    ) -> "RidgeScorer":
        inverse = self._inverse(kernel)
        # An unpenalized intercept. Without it, centering would betray a held-out row's label.
        intercept = inverse.sum(0) / inverse.sum()
        dual = inverse - np.outer(inverse.sum(1), intercept)
        return RidgeScorer(
            (targets @ dual + intercept)[None] * kernel.any(),
            _held_out(dual, groups)[calibrating][None] * kernel.any(),
            calibrating,
        )

    _fit_across_channels = _fit

    def _inverse(self, kernel: np.ndarray) -> np.ndarray:
        regularized = torch.from_numpy(kernel + self.alpha * np.eye(len(kernel)))
        return torch.linalg.cholesky(regularized).cholesky_inverse().numpy()


class LinearRidge(BalancedRidge):
    """Its score is proportional to the features, so it carries over from clean shadows to noise.

    Noise shrinks all of a target's cosines alike. An intercept or a fixed threshold would then put
    every target in one class. So unless the shadows are like the targets, there is no intercept,
    and the threshold shrinks with the target's cosine to the shadows.
    """

    standardizes = False

    def _fit_across_channels(
        self, kernel: np.ndarray, targets: np.ndarray, groups: np.ndarray, calibrating: np.ndarray
    ) -> "RidgeScorer":
        dual, others = self._inverse(kernel), groups[:, None] != groups
        usual = ((kernel * others).sum(1) / others.sum(1).clip(min=1))[calibrating]
        return RidgeScorer(
            (targets @ dual)[None],
            _held_out(dual, groups)[calibrating][None] * kernel.any(),
            calibrating,
            reach=targets.mean(1, keepdims=True) * usual.mean() / (np.mean(usual**2) + _TINY),
        )


@dataclass(frozen=True)
class RidgeScorer:
    """For each member of an ensemble, the matrices that take labels to raw scores."""

    targets: np.ndarray
    held_out: np.ndarray
    """Scores each shadow of the first channel as if its group had been left out."""
    calibrating: np.ndarray
    """Marks those shadows."""
    reach: np.ndarray | float = 1.0
    """The share of the shadows' threshold that applies to each target."""

    def __call__(self, one_hot: np.ndarray) -> np.ndarray:
        # From here on the axes are (class, row, labeling): NumPy is slow along a short last axis.
        one_hot = np.ascontiguousarray(one_hot.T)
        coded = one_hot / one_hot.sum(1, keepdims=True)
        coded -= coded.mean(0)
        scores, held_out = self.targets[:, None] @ coded, self.held_out[:, None] @ coded
        truth = one_hot[:, self.calibrating]
        weights = (truth / truth.sum(1, keepdims=True)).mean(0)
        threshold = np.einsum("np,mcnp->mcp", weights, held_out)[:, :, None]
        scores -= threshold * self.reach
        held_out -= threshold
        if len(scores) > 1:
            mix = _discriminant(held_out, truth, weights)
            scores, held_out = (np.einsum("pm,mcnp->cnp", mix, s)[None] for s in (scores, held_out))
        return (scores[0] * _discriminant(held_out, truth, weights)[:, 0]).T


def combine(members: Sequence[Scorer]) -> Scorer:
    """Stack ridge attacks on the same shadows and targets into one."""
    if len(members) == 1:
        return members[0]
    ridges = [member for member in members if isinstance(member, RidgeScorer)]
    return RidgeScorer(
        np.concatenate([ridge.targets for ridge in ridges]),
        np.concatenate([ridge.held_out for ridge in ridges]),
        ridges[0].calibrating,
    )


def _held_out(dual: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Leave-one-group-out predictions in closed form: a group's residual is Q_gg^-1 (Q y)_g."""
    if len(set(groups)) == 1:
        groups = np.arange(len(groups))
    matrix = np.eye(len(dual))
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = np.argsort(group, kind="stable")
    for size in set(sizes):
        rows = order[sizes[group[order]] == size].reshape(-1, size)
        matrix[rows] -= np.linalg.inv(dual[rows[:, :, None], rows[:, None]]) @ dual[rows]
    return matrix


def _discriminant(held_out: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(labeling, member): weights in the log odds, from a linear discriminant kept positive."""
    members, classes, rows, _ = held_out.shape
    weighted, spread = held_out * weights, 1 - 1 / classes
    slope = np.einsum("mcnp,cnp->pm", weighted, truth - 1 / classes) / spread
    moments = np.einsum("mcnp,kcnp->pmk", weighted, held_out)
    covariance = (moments - spread * slope[:, :, None] * slope[:, None]) / (classes - 1)
    # A handful of shadows can fit perfectly by luck, which must not read as certainty.
    variance = covariance.diagonal(0, 1, 2).clip(min=0) + slope**2 / rows / 4 + _TINY
    least = _LEAST_SEPARATION / np.sqrt(variance) * (moments.diagonal(0, 1, 2) > 0)
    covariance *= (1 - _COVARIANCE_SHRINKAGE) * (1 - np.eye(members))
    covariance += variance[:, :, None] * np.eye(members)
    return np.maximum(np.linalg.solve(covariance, slope[..., None])[..., 0], least)
