"""Similarities between updates, after standardizing on the shadows alone."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch

from fedasr.features import Features
from fedasr.models.layout import layer_of

_COLUMNS_AT_ONCE = 1024
# A feature that barely varies among the shadows must not drown the others in a target.
_MAX_DEVIATIONS = 5.0


class Similarities:
    """Inner products are kept for each layer, so that a study of layers needs no second pass."""

    def __init__(self, shadows: Features, targets: Features) -> None:
        n = self._n = len(shadows.values)
        self._shape = (n + len(targets.values), n + 1)
        # The last column holds each row's squared length.
        self._sums: dict[str | None, torch.Tensor] = defaultdict(lambda: torch.zeros(self._shape))
        for name, z in _standardized(shadows, targets):
            sums = self._sums[layer_of(name)]
            sums[:, :n].addmm_(z, z[:n].T)
            sums[:, n] += torch.linalg.vector_norm(z, dim=1).square()

    def cosines(self, layer: str | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Shadows against shadows, and targets against shadows: in one layer, or in all."""
        n, total = self._n, torch.zeros(self._shape, dtype=torch.float64)
        for sums in [self._sums[layer]] if layer else self._sums.values():
            total += sums
        lengths = total[:, n].sqrt().clamp(min=1e-12)
        kernel = (total[:, :n] / lengths[:, None] / lengths[:n]).numpy()
        return kernel[:n], kernel[n:]


def _standardized(shadows: Features, targets: Features) -> Iterator[tuple[str, torch.Tensor]]:
    """Columns of the shadows and targets, a few at a time.

    A tensor of zeros did not change, by layer drop for one. That is no evidence, so it is set to
    the mean and does not count toward it.
    """
    for (name, ours), (_, theirs) in zip(shadows.blocks(), targets.blocks(), strict=True):
        present = torch.from_numpy(np.concatenate([_any(ours), _any(theirs)]))
        weights = present[: len(ours)].float()
        if (count := weights.sum()) < 2:
            continue
        weights /= count
        for start in range(0, ours.shape[1], _COLUMNS_AT_ONCE):
            columns = slice(start, start + _COLUMNS_AT_ONCE)
            z = torch.from_numpy(np.concatenate([ours[:, columns], theirs[:, columns]]))
            z = z.to(torch.promote_types(z.dtype, torch.float32))
            # Shifting by a row makes a constant column zero; scaling keeps squares in range.
            z -= z[weights.argmax()].clone()
            z = z.div_(z[: len(ours)].abs().max().clamp(min=1e-36)).float()
            z -= weights @ z[: len(ours)]
            spread = (weights @ z[: len(ours)].square()).sqrt()
            z *= torch.where(spread > 0, 1 / spread, 0)
            yield name, z.clamp_(-_MAX_DEVIATIONS, _MAX_DEVIATIONS).mul_(present[:, None])


def _any(block: np.ndarray) -> np.ndarray:
    """For each row. The first few columns settle it for nearly all."""
    found = block[:, :16].any(1)
    found[~found] = block[~found].any(1)
    return found
