"""Class-balanced kernel ridge, calibrated and combined by cross-validation on the shadows.

Ridge scores are linear in the labels. Balancing sits in the labels' coding and in the threshold,
not in sample weights, so one matrix serves every labeling.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby, islice

import numpy as np
import torch

from attacks.classifier import Classifier, Shadows, Variants
from fedasr.features import Features
from fedasr.models.layout import Layout
from fedasr.statistics.permutations import Scorer
from fedasr.training.hardware import usable_cores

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
        similarities = Similarities(shadows.features, targets, layout)

        def variant(layer: str | None, rows: np.ndarray) -> Scorer:
            kernel, to_targets = similarities.cosines(layer)
            kernel, calibrating = kernel[np.ix_(rows, rows)], shadows.channels[rows] == 0
            regularized = torch.from_numpy(kernel + self.alpha * np.eye(len(kernel)))
            inverse = torch.linalg.cholesky(regularized).cholesky_inverse().numpy()
            # An unpenalized intercept. Without it, centering would betray a held-out row's label.
            intercept = inverse.sum(0) / inverse.sum()
            dual = inverse - np.outer(inverse.sum(1), intercept)
            return RidgeScorer(
                (to_targets[:, rows] @ dual + intercept)[None] * kernel.any(),
                _held_out(dual, shadows.groups[rows])[calibrating][None] * kernel.any(),
                calibrating,
            )

        return variant


@dataclass(frozen=True)
class RidgeScorer:
    """For each member of an ensemble, the matrices that take labels to raw scores."""

    targets: np.ndarray
    held_out: np.ndarray
    """Scores each shadow of the first channel as if its group had been left out."""
    calibrating: np.ndarray
    """Marks those shadows."""

    def __call__(self, one_hot: np.ndarray) -> np.ndarray:
        # From here on the axes are (class, row, labeling): NumPy is slow along a short last axis.
        one_hot = np.ascontiguousarray(one_hot.T)
        coded = one_hot / one_hot.sum(1, keepdims=True)
        coded -= coded.mean(0)
        scores, held_out = self.targets[:, None] @ coded, self.held_out[:, None] @ coded
        truth = one_hot[:, self.calibrating]
        weights = (truth / truth.sum(1, keepdims=True)).mean(0)
        threshold = np.einsum("np,mcnp->mcp", weights, held_out)[:, :, None]
        scores -= threshold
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


_COLUMNS_AT_ONCE, _SPANS_A_TURN = 1024, 16
# A feature that barely varies among the shadows must not drown the others in a target.
_MAX_DEVIATIONS = 5.0


@dataclass(frozen=True)
class _Span:
    """Some columns of one tensor's features."""

    layer: str | None
    shadows: np.ndarray
    targets: np.ndarray
    present: torch.Tensor
    """For each shadow and target, whether the tensor changed."""


class Similarities:
    """Inner products are kept for each layer, so that a study of layers needs no second pass."""

    def __init__(self, shadows: Features, targets: Features, layout: Layout) -> None:
        n = self._n = len(shadows.values)
        self._shape = (n + len(targets.values), n + 1)
        self._sums: dict[str | None, torch.Tensor] = defaultdict(lambda: torch.zeros(self._shape))
        turns = list(_grouped(_spans(shadows, targets, layout)))
        with ThreadPoolExecutor(usable_cores()) as pool:
            run = pool.map if len(turns) > 1 else map
            for spans, sums in zip(turns, run(self._products, turns), strict=True):
                self._sums[spans[0].layer] += sums

    def cosines(self, layer: str | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Shadows against shadows, and targets against shadows: in one layer, or in all."""
        n, total = self._n, torch.zeros(self._shape, dtype=torch.float64)
        for sums in [self._sums[layer]] if layer else self._sums.values():
            total += sums
        lengths = total[:, n].sqrt().clamp(min=1e-12)
        kernel = (total[:, :n] / lengths[:, None] / lengths[:n]).numpy()
        return kernel[:n], kernel[n:]

    def _products(self, spans: list[_Span]) -> torch.Tensor:
        """The last column holds each row's squared length."""
        n, sums = self._n, torch.zeros(self._shape)
        for z in map(_standardized, spans):
            sums[:, :n].addmm_(z, z[:n].T)
            sums[:, n] += torch.linalg.vector_norm(z, dim=1).square()
        return sums


def _spans(shadows: Features, targets: Features, layout: Layout) -> Iterator[_Span]:
    for (name, ours), (_, theirs) in zip(shadows.blocks(), targets.blocks(), strict=True):
        present = torch.from_numpy(np.concatenate([_any(ours), _any(theirs)]))
        if present[: len(ours)].sum() >= 2:
            for start in range(0, ours.shape[1], _COLUMNS_AT_ONCE):
                columns = slice(start, start + _COLUMNS_AT_ONCE)
                yield _Span(layout.layer_of(name), ours[:, columns], theirs[:, columns], present)


def _grouped(spans: Iterator[_Span]) -> Iterator[list[_Span]]:
    """Within a layer, and whatever the number of cores, so that the sums repeat exactly."""
    for _, of_layer in groupby(spans, key=lambda span: span.layer):
        while group := list(islice(of_layer, _SPANS_A_TURN)):
            yield group


def _standardized(span: _Span) -> torch.Tensor:
    """The shadows' rows, then the targets'.

    A tensor of zeros did not change, by layer drop for one. That is no evidence, so it is set to
    the mean and does not count toward it.
    """
    n = len(span.shadows)
    weights = span.present[:n] / span.present[:n].sum()
    z = torch.from_numpy(np.concatenate([span.shadows, span.targets]))
    z = z.to(torch.promote_types(z.dtype, torch.float32))
    # Shifting by a row makes a constant column zero; scaling keeps squares in range.
    z -= z[weights.argmax()].clone()
    z = z.div_(z[:n].abs().max().clamp(min=1e-36)).float()
    z -= weights @ z[:n]
    spread = (weights @ z[:n].square()).sqrt()
    z *= torch.where(spread > 0, 1 / spread, 0)
    return z.clamp_(-_MAX_DEVIATIONS, _MAX_DEVIATIONS).mul_(span.present[:, None])


def _any(block: np.ndarray) -> np.ndarray:
    """For each row. The first few columns settle it for nearly all."""
    found = np.asarray(block[:, :16].any(1))
    found[~found] = block[~found].any(1)
    return found
