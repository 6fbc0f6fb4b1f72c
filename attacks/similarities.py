"""Cosines between updates' features, in pieces that stay in a CPU's cache."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import groupby, islice

import numpy as np
import torch

from fedasr.hardware.cores import map_bounded
from fedasr.models.layout import Layout
from fedasr.storage.features import Features

_COLUMNS_AT_ONCE, _SPANS_A_TURN = 1024, 16
# A feature that barely varies among the shadows must not drown the others in a target.
_MAX_DEVIATIONS = 5.0
_MOST_PARTS = 32


@dataclass(frozen=True)
class _Span:
    """A span is some columns of one tensor's features."""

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
        turns = list(_grouped(_spans(shadows, targets, layout)))
        # Threads gain nothing on a few small products.
        is_small = (shadows.values.size + targets.values.size) < _COLUMNS_AT_ONCE**2
        size = 4 * self._shape[0] * self._shape[1]
        products = (
            map(self._products, turns) if is_small else map_bounded(self._products, turns, size)
        )
        for spans, sums in zip(turns, products, strict=True):
            layer = spans[0].layer
            self._sums[layer] = self._sums[layer].add_(sums) if layer in self._sums else sums

    def cosines(
        self, layer: str | None = None, rows: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """These shadows against each other, and targets against them: in one layer, or in all."""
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

    def _products(self, spans: list[_Span]) -> torch.Tensor:
        """The last column holds each row's squared length."""
        n, sums = self._n, torch.zeros(self._shape)
        for z in map(self._values, spans):
            sums[:, :n].addmm_(z, z[:n].T)
            sums[:, n] += torch.linalg.vector_norm(z, dim=1).square()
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
    for (name, ours), (_, theirs) in zip(shadows.blocks(), targets.blocks(), strict=True):
        present = torch.from_numpy(np.concatenate([_any(ours), _any(theirs)]))
        layer = layout.layer_of(name) if layout else None
        if present[: len(ours)].sum() >= 2:
            for start in range(0, ours.shape[1], _COLUMNS_AT_ONCE):
                columns = slice(start, start + _COLUMNS_AT_ONCE)
                yield _Span(name, layer, ours[:, columns], theirs[:, columns], present)


def _grouped(spans: Iterator[_Span]) -> Iterator[list[_Span]]:
    """Within a layer, and whatever the number of cores, so that the sums repeat exactly."""
    for _, of_layer in groupby(spans, key=lambda span: span.layer):
        while group := list(islice(of_layer, _SPANS_A_TURN)):
            yield group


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
    """For each row. The first few columns settle it for nearly all."""
    found = np.asarray(block[:, :16].any(1))
    found[~found] = block[~found].any(1)
    return found
