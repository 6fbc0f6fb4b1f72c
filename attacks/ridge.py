"""Class-balanced kernel ridge, calibrated and combined by cross-validation on the shadows.

Ridge scores are linear in the labels. Balancing sits in the labels' coding and in the threshold,
not in sample weights, so one matrix serves every labeling.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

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
_PENALTY, _TINY = 0.1, 1e-20
# Without evidence on the shadows, scores shrink to almost nothing but still rank the targets.
_LEAST_SEPARATION = 0.05
_COVARIANCE_SHRINKAGE = 0.3


@dataclass(frozen=True)
class _Span:
    tensor: str
    shadows: np.ndarray
    targets: np.ndarray
    present: torch.Tensor
    """For each shadow and target, whether the tensor changed."""

    def values(self, standardize: bool) -> torch.Tensor:
        """Returns the shadows' rows, then the targets'."""
        n, z = len(self.shadows), torch.from_numpy(np.concatenate([self.shadows, self.targets]))
        if not standardize:
            return z.float()
        # A tensor of zeros did not change, by layer drop for one. That is no evidence, so it is set
        # to the mean and does not count toward it.
        weights = self.present[:n] / self.present[:n].sum()
        z = z.to(torch.promote_types(z.dtype, torch.float32))
        # Shifting by a row makes a constant column zero; scaling keeps squares in range.
        z -= z[weights.argmax()].clone()
        z = z.div_(z[:n].abs().max().clamp(min=1e-36)).float()
        z -= weights @ z[:n]
        spread = (weights @ z[:n].square()).sqrt()
        z *= torch.where(spread > 0, 1 / spread, 0)
        return z.clamp_(-_MAX_DEVIATIONS, _MAX_DEVIATIONS).mul_(self.present[:, None])


def products_by_layer(
    shadows: Features, targets: Features, layout: Layout | None, standardize: bool
) -> dict[str | None, torch.Tensor]:
    """Returns all rows' inner products with the shadows, by layer, and under `None` in total.

    The last column holds each row's squared length.
    """
    n = len(shadows.values)
    shape = n + len(targets.values), n + 1

    def multiply(span: _Span) -> torch.Tensor:
        z, products = span.values(standardize), torch.zeros(shape)
        products[:, :n].addmm_(z, z[:n].T)
        products[:, n] = torch.linalg.vector_norm(z, dim=1).square()
        return products

    spans = list(_spans(shadows, targets))
    by_span: Iterator[torch.Tensor] = map(multiply, spans)
    # Threads gain nothing on a few small products.
    if shadows.values.size + targets.values.size >= _LEAST_COLUMNS**2:
        by_span = map_bounded(multiply, spans, 4 * shape[0] * shape[1])
    sums: dict[str | None, torch.Tensor] = defaultdict(lambda: torch.zeros(shape))
    for span, products in zip(spans, by_span, strict=True):
        sums[layout.layer_of(span.tensor) if layout else None] += products
    if sums:
        sums[None] = reduce(torch.add, sums.values())
    return sums


def cosines(products: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns those of these shadows to each other, and those of the targets to them."""
    lengths = np.sqrt(products[:, -1], dtype=float).clip(min=1e-12)
    both = np.concatenate([rows, np.arange(products.shape[1] - 1, len(products))])
    kernel = products.take(both, 0).take(rows, 1) / lengths[both, None]
    kernel /= lengths[rows]
    return kernel[: len(rows)], kernel[len(rows) :]


def cosines_by_part(
    shadows: Features, targets: Features, layout: Layout, standardize: bool
) -> list[np.ndarray]:
    """Of all rows against all, the shadows' first: for each tensor, or if many, for each layer."""
    sums: dict[str | None, torch.Tensor] = {}
    for span in _spans(shadows, targets):
        values = span.values(standardize)
        part = span.tensor if len(shadows.widths) <= _MOST_PARTS else layout.layer_of(span.tensor)
        sums[part] = values @ values.T + sums.get(part, 0)
    return [normalized(products.double().numpy()) for products in sums.values()]


def normalized(products: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(products.diagonal().clip(min=1e-24))
    return products / lengths / lengths[:, None]


def _spans(shadows: Features, targets: Features) -> Iterator[_Span]:
    width = max(_VALUES_A_SPAN // (len(shadows.values) + len(targets.values)), _LEAST_COLUMNS)
    for (name, ours), (_, theirs) in zip(shadows.blocks(), targets.blocks(), strict=True):
        present = torch.from_numpy(np.concatenate([_any(ours), _any(theirs)]))
        if present[: len(ours)].sum() >= 2:
            for start in range(0, ours.shape[1], width):
                columns = slice(start, start + width)
                yield _Span(name, ours[:, columns], theirs[:, columns], present)


def _any(block: np.ndarray) -> np.ndarray:
    found = np.asarray(block[:, :16].any(1))
    found[~found] = block[~found].any(1)
    return found


class BalancedRidge(Classifier):
    """This kernel ridge on the cosines of updates gives log odds for equally likely classes."""

    def prepare(self, shadows: ShadowRows, targets: Features) -> Scorer:
        return self.variants(shadows, targets, None)(None, np.arange(len(shadows.groups)))

    def variants(self, shadows: ShadowRows, targets: Features, layout: Layout | None) -> Variants:
        products = products_by_layer(shadows.features, targets, layout, self.standardizes)
        has_intercept = self.standardizes or shadows.like_targets

        def variant(layer: str | None, rows: np.ndarray) -> Scorer:
            kernels = cosines(products[layer].numpy(), rows)
            return _fit(*kernels, shadows.groups[rows], shadows.defended[rows] == 0, has_intercept)

        return variant


class LinearRidge(BalancedRidge):
    """This classifier is a ridge that carries over from clean shadows to noisy targets.

    Its score is proportional to the features. Noise shrinks all of a target's cosines alike. An
    intercept or a fixed threshold would then put every target in one class. So unless the shadows
    are like the targets, there is no intercept, and the threshold shrinks with the target's cosine
    to the shadows.
    """

    standardizes = False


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


def _fit(
    kernel: np.ndarray,
    targets: np.ndarray,
    groups: np.ndarray,
    calibrating: np.ndarray,
    has_intercept: bool,
) -> RidgeScorer:
    is_blank, intercept, reach = not kernel.any(), 0.0, 1.0
    if has_intercept:
        # It is not penalized. Without it, centering would betray a held-out row's label.
        dual = _invert(kernel)
        sums = dual.sum(0)
        intercept = sums / sums.sum()
        dual -= np.outer(sums, intercept)
    else:
        others = groups[:, None] != groups
        usual = (kernel.sum(1, where=others) / others.sum(1).clip(min=1))[calibrating]
        reach = targets.mean(1, keepdims=True) * usual.mean() / (np.mean(usual**2) + _TINY)
        dual = _invert(kernel)
    to_targets = (targets @ dual + intercept).astype(np.float32)
    held_out = _held_out(dual, groups, calibrating)
    if is_blank:
        to_targets[:] = held_out[:] = 0
    return RidgeScorer((to_targets,), (held_out,), calibrating, reach)


def _invert(kernel: np.ndarray) -> np.ndarray:
    """Adds the penalty to the diagonal, and inverts the kernel in its own memory."""
    diagonal = np.diag_indices(len(kernel))
    kernel[diagonal] += _PENALTY
    factor, failed = lapack.dpotrf(kernel.T, overwrite_a=True)
    if failed:
        raise np.linalg.LinAlgError("The cosines are not positive definite.")
    inverse = lapack.dpotri(factor, overwrite_c=True)[0].T
    inverse += inverse.T
    inverse[diagonal] /= 2
    return inverse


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
