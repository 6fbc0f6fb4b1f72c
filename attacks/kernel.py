"""Similarities between updates, after standardizing on the shadows alone."""

from collections.abc import Iterator

import numpy as np
import torch

from fedasr.features import Features

_COLUMNS_AT_ONCE = 4096
# A feature that barely varies among the shadows must not drown the others in a target.
_MAX_DEVIATIONS = 5.0


def cosine_kernel(shadows: Features, targets: Features) -> tuple[np.ndarray, np.ndarray]:
    """Shadows against shadows, and targets against shadows."""
    n = len(shadows.values)
    products = torch.zeros(n + len(targets.values), n, dtype=torch.float64)
    squares = torch.zeros(len(products), dtype=torch.float64)
    for z in _standardized(shadows, targets):
        products += z @ z[:n].T
        squares += z.square().sum(1)
    lengths = squares.sqrt().clamp(min=1e-12)
    kernel = (products / lengths[:, None] / lengths[:n]).numpy()
    return kernel[:n], kernel[n:]


def _standardized(shadows: Features, targets: Features) -> Iterator[torch.Tensor]:
    """Columns of the shadows and targets, a few at a time.

    A tensor of zeros did not change, by layer drop for one. That is no evidence, so it is set to
    the mean and does not count toward it.
    """
    for (_, ours), (_, theirs) in zip(shadows.blocks(), targets.blocks(), strict=True):
        present = torch.from_numpy(np.concatenate([ours.any(1), theirs.any(1)]))
        weights = present[: len(ours)].float()
        if (count := weights.sum()) < 2:
            continue
        weights /= count
        for start in range(0, ours.shape[1], _COLUMNS_AT_ONCE):
            columns = slice(start, start + _COLUMNS_AT_ONCE)
            z = torch.from_numpy(np.concatenate([ours[:, columns], theirs[:, columns]]))
            z = z.to(torch.promote_types(z.dtype, torch.float32))
            # Shifting by a row makes a constant column zero; scaling keeps squares in range.
            z = z - z[weights.argmax()]
            z = z.div_(z[: len(ours)].abs().max().clamp(min=1e-36)).float()
            z -= weights @ z[: len(ours)]
            spread = (weights @ z[: len(ours)].square()).sqrt()
            z *= torch.where(spread > 0, 1 / spread, 0)
            yield z.clamp_(-_MAX_DEVIATIONS, _MAX_DEVIATIONS).mul_(present[:, None])
