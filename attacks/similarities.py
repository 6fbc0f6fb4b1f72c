"""Cosines between updates' features, in pieces that stay in a CPU's cache."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby, islice

import numpy as np
import torch

from fedasr.features import Features
from fedasr.models.layout import Layout
from fedasr.training.hardware import usable_cores

_COLUMNS_AT_ONCE, _SPANS_A_TURN = 1024, 16
# A feature that barely varies among the shadows must not drown the others in a target.
_MAX_DEVIATIONS = 5.0
_MOST_PARTS = 32


@dataclass(frozen=True)
class _Span:
    """Some columns of one tensor's features."""

    tensor: str
    layer: str | None
    shadows: np.ndarray
    targets: np.ndarray
    present: torch.Tensor
    """For each shadow and target, whether the tensor changed."""


class Similarities:
    """Inner products are kept for each layer, so that a study of layers needs no second pass."""

    def __init__(
        self, shadows: Features, targets: Features, layout: Layout, standardize: bool = True
    ) -> None:
        self._values = _standardized if standardize else _unchanged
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


def _spans(shadows: Features, targets: Features, layout: Layout) -> Iterator[_Span]:
    for (name, ours), (_, theirs) in zip(shadows.blocks(), targets.blocks(), strict=True):
        present = torch.from_numpy(np.concatenate([_any(ours), _any(theirs)]))
        if present[: len(ours)].sum() >= 2:
            for start in range(0, ours.shape[1], _COLUMNS_AT_ONCE):
                columns = slice(start, start + _COLUMNS_AT_ONCE)
                yield _Span(
                    name, layout.layer_of(name), ours[:, columns], theirs[:, columns], present
                )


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
