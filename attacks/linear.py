"""The attack on the whole update, which noise and averaging do not fool.

Noise spreads over every weight, and a linear score meets only one direction of it. So no weight is
dropped, and none is added to another: hashing them into buckets would pile up their noise. Each is
rounded to -1, 0 or 1 times its block's scale instead, as in ternary weight networks (Li et al.,
2016). That takes 1.65 bits a weight, and lets Gaussian noise count 1.11 times as much.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from scipy.linalg import lapack

from attacks.featurizer import Featurizer, Stack
from attacks.ridge import LinearRidge
from fedasr.hardware.machine import map_bounded, pieces
from fedasr.storage.store import Features, checksum_of, stream_features

_CODES, _DIGITS = 64, 5
"""A block is so many bytes of so many ternary digits, and then its scale in bfloat16."""
_BLOCK, BLOCK_BYTES = _CODES * _DIGITS, _CODES + 2
# Of the mean magnitude. It is the best threshold for Gaussian values.
_THRESHOLD = 0.75
# Its square has to fit into float32.
_LARGEST_SCALE = 1e12
_BLOCKS_MULTIPLIED = 16
_LEAST_RESIDUAL = 1e-6
_BYTES_AT_ONCE, _BYTES_A_FILE, _MOST_REMEMBERED = 2**27, 2**18, 2048
# Rounding a code to a multiple of a place leaves the digits from that place up.
_FROM_PLACE = (np.arange(256).astype(np.int8)[:, None] / 3.0 ** np.arange(_DIGITS + 1)).round()
_DIGITS_BY_BYTE = (_FROM_PLACE[:, :-1] - 3 * _FROM_PLACE[:, 1:]).astype(np.float32)


class Linear(Featurizer):
    is_streamed = True

    def featurize_stack(self, stack: Stack) -> torch.Tensor:
        return torch.hstack([_packed(piece) for piece in pieces(stack.delta, _BLOCK)])

    def classifier(self) -> LinearRidge:
        return LinearRidge()

    def load(self, paths: Sequence[Path], fill: bool = False) -> Features:
        files = sorted((checksum_of(path), path) for path in paths)
        embedded = _remembered if len(paths) <= _MOST_REMEMBERED else _embedded
        places = {path: place for place, (_, path) in enumerate(files)}
        return embedded(tuple(files)).rows([places[path] for path in paths])

    def comparable(self, features: Features) -> Features:
        return embed([features.values], len(features.values))


def _embedded(files: tuple[tuple[str, Path], ...]) -> Features:
    paths = [path for _, path in files]
    blocks = max(min(_BYTES_AT_ONCE // len(paths), _BYTES_A_FILE) // BLOCK_BYTES, 1)
    return embed(stream_features(paths, blocks * BLOCK_BYTES), len(paths))


# Several questions read the same updates, each in its own order and with each kind of shadows.
_remembered = lru_cache(4)(_embedded)


def embed(spans: Iterable[np.ndarray], updates: int) -> Features:
    """Short rows that have the same cosines as the updates. Each span holds whole blocks."""
    products, width = np.zeros((updates, updates)), _BLOCKS_MULTIPLIED * BLOCK_BYTES
    for span in spans:
        parts = (span[:, start : start + width] for start in range(0, span.shape[1], width))
        for part in map_bounded(_products, filter(np.any, parts), 4 * updates**2):
            products += part
    lengths = np.sqrt(products.diagonal()).clip(min=np.finfo(np.float32).tiny)
    products /= lengths
    products /= lengths[:, None]
    # Cholesky's factor, with pivots, as some updates may repeat others or be zero.
    factor, order, rank, _ = lapack.dpstrf(products.T, _LEAST_RESIDUAL, overwrite_a=True)
    rows = np.zeros((updates, updates), np.float32)
    for step, update in enumerate(order - 1):
        # Rounded, so that equal updates get equal rows.
        known = min(step + 1, rank)
        rows[update, :known] = factor[:known, step].round(8)
    return Features(rows, {"whole update": updates})


def _packed(values: torch.Tensor) -> torch.Tensor:
    if short := -values.shape[1] % _BLOCK:
        values = torch.nn.functional.pad(values, (0, short))
    blocks = values.reshape(-1, _BLOCK)
    sizes = blocks.abs()
    # Zeros, as from padding or top-k, do not lower the threshold.
    kept = sizes.sign()
    typical = sizes.sum(1, keepdim=True) / kept.sum(1, keepdim=True).clamp(min=1)
    torch.gt(sizes, _THRESHOLD * typical, out=kept)
    scales = sizes.mul_(kept).sum(1, keepdim=True) / kept.sum(1, keepdim=True).clamp(min=1)
    # Made on the device, as an upload would wait for it. A GPU's powers can be inexact.
    places = (3 ** torch.arange(_DIGITS, dtype=values.dtype, device=values.device)).round()
    codes = kept.copysign_(blocks).view(-1, _DIGITS) @ places
    scales = scales.clamp(max=_LARGEST_SCALE).bfloat16().view(torch.int8)
    return torch.hstack([codes.view(-1, _CODES).to(torch.int8), scales]).view(len(values), -1)


def unpacked(packed: np.ndarray) -> np.ndarray:
    blocks = packed.reshape(-1, BLOCK_BYTES)
    scales = torch.from_numpy(blocks[:, _CODES:].copy()).view(torch.bfloat16).float().numpy()
    digits = _DIGITS_BY_BYTE.take(blocks[:, :_CODES].view(np.uint8), axis=0).reshape(-1, _BLOCK)
    digits *= scales
    return digits.reshape(len(packed), -1)


def _products(packed: np.ndarray) -> np.ndarray:
    values = unpacked(packed)
    return values @ values.T
