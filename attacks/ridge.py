"""Class-balanced kernel ridge, calibrated and combined by cross-validation on the shadows.

Ridge scores are linear in the labels. Balancing sits in the labels' coding and in the threshold,
not in sample weights, so one matrix serves every labeling.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
import torch
from scipy.linalg import lapack

from attacks.classifier import Classifier, ShadowRows, Variants
from fedasr.hardware.machine import map_bounded
from fedasr.models.layout import Layout
from fedasr.statistics.permutations import Scorer
from fedasr.storage.store import Features

_LEAST_COLUMNS, _VALUES_A_SPAN = 1024, 2**17
# A feature that barely varies among the shadows must not drown the others in a target.
_MAX_DEVIATIONS = 5.0
_MOST_PARTS = 32
_TINY = 1e-20
# Without evidence on the shadows, scores shrink to almost nothing but still rank the targets.
_LEAST_SEPARATION = 0.05
_COVARIANCE_SHRINKAGE = 0.3


@dataclass(frozen=True)
class _Span:
    tensor: str
    layer: str | None
    shadows: np.ndarray
    targets: np.ndarray
    present: torch.Tensor
    """For each shadow and target, whether the tensor changed."""


class Similarities:
    """Similarities give the cosines of shadows and targets to the shadows.

    Inner products are kept for each layer, so that a study of layers needs no second pass.
    """

    def __init__(
        self, shadows: Features, targets: Features, layout: Layout | None, standardize: bool = True
    ) -> None:
        self._values = _standardized if standardize else _unchanged
        n = self._n = len(shadows.values)
        self._shape = (n + len(targets.values), n + 1)
        self._sums: dict[str | None, torch.Tensor] = {}
        spans = list(_spans(shadows, targets, layout))
        products: Iterator[torch.Tensor] = map(self._products, spans)
        # Threads gain nothing on a few small products.
        if shadows.values.size + targets.values.size >= _LEAST_COLUMNS**2:
            products = map_bounded(self._products, spans, 4 * self._shape[0] * self._shape[1])
        for span, sums in zip(spans, products, strict=True):
            layer = span.layer
            self._sums[layer] = self._sums[layer].add_(sums) if layer in self._sums else sums

    def cosines(
        self, layer: str | None = None, rows: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        n, rows = self._n, np.arange(self._n) if rows is None else rows
        sums = self._sums.get(layer) if layer else self._total
        products = np.zeros(self._shape, np.float32) if sums is None else sums.numpy()
        lengths = np.sqrt(products[:, n], dtype=float).clip(min=1e-12)
        both = np.concatenate([rows, np.arange(n, len(products))])
        kernel = products.take(both, 0).take(rows, 1) / lengths[both, None]
        kernel /= lengths[rows]
        return kernel[: len(rows)], kernel[len(rows) :]

    @cached_property
    def _total(self) -> torch.Tensor | None:
        return reduce(torch.add, self._sums.values()) if self._sums else None

    def _products(self, span: _Span) -> torch.Tensor:
        """The last column holds each row's squared length."""
        n, z, sums = self._n, self._values(span), torch.zeros(self._shape)
        sums[:, :n].addmm_(z, z[:n].T)
        sums[:, n] = torch.linalg.vector_norm(z, dim=1).square()
        return sums


def cosines_by_part(
    shadows: Features, targets: Features, layout: Layout, standardize: bool
) -> list[np.ndarray]:
    """Of all rows against all, the shadows' first: for each tensor, or if many, for each layer."""
    sums: dict[str | None, torch.Tensor] = {}
    for span in _spans(shadows, targets, layout):
        values = _standardized(span) if standardize else _unchanged(span)
        part = span.tensor if len(shadows.widths) <= _MOST_PARTS else span.layer
        sums[part] = values @ values.T + sums.get(part, 0)
    return [normalized(products.double().numpy()) for products in sums.values()]


def normalized(products: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(products.diagonal().clip(min=1e-24))
    return products / lengths / lengths[:, None]


def _spans(shadows: Features, targets: Features, layout: Layout | None) -> Iterator[_Span]:
    width = max(_VALUES_A_SPAN // (len(shadows.values) + len(targets.values)), _LEAST_COLUMNS)
    for (name, ours), (_, theirs) in zip(shadows.blocks(), targets.blocks(), strict=True):
        present = torch.from_numpy(np.concatenate([_any(ours), _any(theirs)]))
        layer = layout.layer_of(name) if layout else None
        if present[: len(ours)].sum() >= 2:
            for start in range(0, ours.shape[1], width):
                columns = slice(start, start + width)
                yield _Span(name, layer, ours[:, columns], theirs[:, columns], present)


def _unchanged(span: _Span) -> torch.Tensor:
    return torch.from_numpy(np.concatenate([span.shadows, span.targets])).float()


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
    found = np.asarray(block[:, :16].any(1))
    found[~found] = block[~found].any(1)
    return found


class BalancedRidge(Classifier):
    """This classifier is a class-balanced kernel ridge on the cosines between updates.

    Scores are log odds for equally likely classes. `alpha` is relative to a unit diagonal.
    """

    def __init__(self, alpha: float = 0.1) -> None:
        self.alpha = alpha

    def prepare(self, shadows: ShadowRows, targets: Features) -> Scorer:
        return self.variants(shadows, targets, None)(None, np.arange(len(shadows.groups)))

    def variants(self, shadows: ShadowRows, targets: Features, layout: Layout | None) -> Variants:
        similarities = Similarities(shadows.features, targets, layout, self.standardizes)

        def variant(layer: str | None, rows: np.ndarray) -> Scorer:
            fit = self._fit if shadows.like_targets else self._fit_across_defenses
            calibrating = shadows.defended[rows] == 0
            return fit(*similarities.cosines(layer, rows), shadows.groups[rows], calibrating)

        return variant

    def _fit(
        self, kernel: np.ndarray, targets: np.ndarray, groups: np.ndarray, calibrating: np.ndarray
    ) -> "RidgeScorer":
        is_blank, dual = not kernel.any(), self._invert(kernel)
        # An unpenalized intercept. Without it, centering would betray a held-out row's label.
        sums = dual.sum(0)
        intercept = sums / sums.sum()
        dual -= np.outer(sums, intercept)
        to_targets = (targets @ dual + intercept).astype(np.float32)
        held_out = _held_out(dual, groups, calibrating)
        if is_blank:
            to_targets[:] = held_out[:] = 0
        return RidgeScorer((to_targets,), (held_out,), calibrating)

    _fit_across_defenses = _fit

    def _invert(self, kernel: np.ndarray) -> np.ndarray:
        """With alpha on its diagonal, and in its own memory."""
        diagonal = np.diag_indices(len(kernel))
        kernel[diagonal] += self.alpha
        factor, failed = lapack.dpotrf(kernel.T, overwrite_a=True)
        if failed:
            raise np.linalg.LinAlgError("The cosines are not positive definite.")
        inverse = lapack.dpotri(factor, overwrite_c=True)[0].T
        inverse += inverse.T
        inverse[diagonal] /= 2
        return inverse


class LinearRidge(BalancedRidge):
    """This classifier is a ridge that carries over from clean shadows to noisy targets.

    Its score is proportional to the features. Noise shrinks all of a target's cosines alike. An
    intercept or a fixed threshold would then put every target in one class. So unless the shadows
    are like the targets, there is no intercept, and the threshold shrinks with the target's cosine
    to the shadows.
    """

    standardizes = False

    def _fit_across_defenses(
        self, kernel: np.ndarray, targets: np.ndarray, groups: np.ndarray, calibrating: np.ndarray
    ) -> "RidgeScorer":
        is_blank, others = not kernel.any(), groups[:, None] != groups
        usual = (kernel.sum(1, where=others) / others.sum(1).clip(min=1))[calibrating]
        dual = self._invert(kernel)
        held_out = _held_out(dual, groups, calibrating)
        if is_blank:
            held_out[:] = 0
        return RidgeScorer(
            ((targets @ dual).astype(np.float32),),
            (held_out,),
            calibrating,
            reach=targets.mean(1, keepdims=True) * usual.mean() / (np.mean(usual**2) + _TINY),
        )


@dataclass(frozen=True)
class RidgeScorer:
    targets: tuple[np.ndarray, ...]
    held_out: tuple[np.ndarray, ...]
    """Scores each calibrating shadow as if its group had been left out."""
    calibrating: np.ndarray
    reach: np.ndarray | float = 1.0
    """The share of the shadows' threshold that applies to each target."""

    def __call__(self, one_hot: np.ndarray) -> np.ndarray:
        # From here on the axes are (class, row, labeling): NumPy is slow along a short last axis.
        one_hot = np.ascontiguousarray(one_hot.T, np.float32)
        classes, coded = len(one_hot), one_hot / one_hot.sum(1, keepdims=True)
        truth, weights = one_hot, coded.mean(0)
        # The second of two classes mirrors the first.
        kept = 1 if classes == 2 else classes
        coded = coded[:kept] - weights
        if not self.calibrating.all():
            truth = one_hot[:, self.calibrating]
            weights = (truth / truth.sum(1, keepdims=True)).mean(0)
        scores = np.stack([matrix @ coded for matrix in self.targets]).astype(float)
        held_out = np.stack([matrix @ coded for matrix in self.held_out])
        threshold = np.einsum("np,mcnp->mcp", weights, held_out)[:, :, None]
        scores -= threshold * self.reach
        held_out -= threshold
        truth = truth[:kept] - 1 / classes
        if len(scores) > 1:
            mix = _discriminant(held_out, truth, weights, classes).T.astype(np.float32, order="C")
            scores, held_out = (np.einsum("mp,mcnp->cnp", mix, s)[None] for s in (scores, held_out))
        odds = scores[0] * _discriminant(held_out, truth, weights, classes)[:, 0]
        return (odds if kept == classes else np.concatenate([odds, -odds])).T


def combine(members: Sequence[Scorer]) -> Scorer:
    if len(members) == 1:
        return members[0]
    ridges = [member for member in members if isinstance(member, RidgeScorer)]
    return RidgeScorer(
        tuple(matrix for ridge in ridges for matrix in ridge.targets),
        tuple(matrix for ridge in ridges for matrix in ridge.held_out),
        ridges[0].calibrating,
    )


def _held_out(dual: np.ndarray, groups: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Leave-one-group-out predictions in closed form: a group's residual is Q_gg^-1 (Q y)_g."""
    if len(set(groups)) == 1:
        groups = np.arange(len(groups))
    matrix = dual.astype(np.float32)
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = np.argsort(group, kind="stable")
    for size in set(sizes):
        rows = order[sizes[group[order]] == size].reshape(-1, size)
        own = rows[:, :, None], rows[:, None]
        matrix[rows] = -np.linalg.inv(dual[own]).astype(np.float32) @ matrix[rows]
        matrix[own] = 0
    return matrix if wanted.all() else matrix[wanted]


def _discriminant(
    held_out: np.ndarray, truth: np.ndarray, weights: np.ndarray, classes: int
) -> np.ndarray:
    """(labeling, member): weights in the log odds, from a linear discriminant kept positive.

    `truth` is centered. It and the scores may leave out a class that mirrors the other.
    """
    members, kept, rows, _ = held_out.shape
    weighted, spread = held_out * weights, 1 - 1 / classes
    slope = np.einsum("mcnp,cnp->pm", weighted, truth).astype(float) * classes / kept / spread
    moments = np.einsum("mcnp,kcnp->pmk", weighted, held_out).astype(float) * classes / kept
    covariance = (moments - spread * slope[:, :, None] * slope[:, None]) / (classes - 1)
    # A handful of shadows can fit perfectly by luck, which must not read as certainty.
    variance = covariance.diagonal(0, 1, 2).clip(min=0) + slope**2 / rows / 4 + _TINY
    least = _LEAST_SEPARATION / np.sqrt(variance) * (moments.diagonal(0, 1, 2) > 0)
    if members == 1:
        return np.maximum(slope / variance, least)
    covariance *= (1 - _COVARIANCE_SHRINKAGE) * (1 - np.eye(members))
    covariance += variance[:, :, None] * np.eye(members)
    return np.maximum(np.linalg.solve(covariance, slope[..., None])[..., 0], least)
