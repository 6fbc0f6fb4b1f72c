"""The compression that deployments use to save bandwidth."""

import math
from dataclasses import replace

import numpy as np
import torch
from pydantic import Field

from fedasr.defenses.built_in import BuiltIn, Encoding
from fedasr.defenses.defense import Update


class TopK(BuiltIn):
    """This defense keeps only the values of each tensor that are largest in magnitude."""

    fraction: float = Field(0.01, gt=0, le=1)

    def alter_update(self, update: Update, rng: np.random.Generator) -> Update:
        return {name: self._sparse(t.flatten()).view(t.shape) for name, t in update.items()}

    def encoding(self, before: Encoding) -> Encoding:
        return replace(before, fraction=min(before.fraction, self.fraction))

    def _sparse(self, values: torch.Tensor) -> torch.Tensor:
        kept = values.abs().topk(math.ceil(self.fraction * len(values)), sorted=False).indices
        return torch.zeros_like(values).index_copy_(0, kept, values[kept])


class Quantize(BuiltIn):
    """This defense rounds each value to a few bits.

    One is the sign, and the others pick among evenly spaced magnitudes. Zeros stay zero, as after
    `topk`.
    """

    bits: int = Field(8, ge=1, le=16)

    def alter_update(self, update: Update, rng: np.random.Generator) -> Update:
        return {name: t.sign() * self._magnitudes(t.abs()) for name, t in update.items()}

    def encoding(self, before: Encoding) -> Encoding:
        return replace(before, bits=min(before.bits, self.bits))

    def _magnitudes(self, exact: torch.Tensor) -> torch.Tensor:
        if self.bits == 1:
            return exact.sum() / exact.count_nonzero().clamp(min=1)
        levels = 2 ** (self.bits - 1)
        step = (exact.max() / levels).clamp(min=torch.finfo(exact.dtype).tiny)
        return (exact / step).floor_().clamp_(max=levels - 1).add_(0.5).mul_(step)
