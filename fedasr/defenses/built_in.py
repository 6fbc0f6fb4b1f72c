"""The base of the built-in defenses, and those that compress an update or only set a guard."""

import math
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr

from fedasr.defenses.defense import Defense, Update
from fedasr.defenses.grammar import Step
from fedasr.models.layout import Layout

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


@dataclass(frozen=True)
class Encoding:
    """An encoding says how compactly an update could be written."""

    fraction: float = 1.0
    """The share of its values that is sent."""
    bits: int = 32

    def size(self, values: int) -> int:
        """Returns the bytes. A sparse update needs a 32-bit index for each value, or a mask."""
        positions = min(32 * self.fraction, 1) if self.fraction < 1 else 0
        return round(values * (self.fraction * self.bits + positions) / 8)


class BuiltIn(BaseModel, Defense):
    """This is the base of the built-in defenses. A subclass's fields are the keys of its spec."""

    model_config = ConfigDict(frozen=True, extra="forbid")
    _layout: Layout = PrivateAttr()

    def model_post_init(self, layout: Layout | None, /) -> None:
        self._layout = layout or Layout()

    def spelled(self, name: str) -> str:
        """Returns its spec under this name, with every option."""
        return str(Step.of(name, **self.model_dump(exclude_none=True)))

    def encoding(self, before: Encoding) -> Encoding:
        return before


class Guarding(BuiltIn):
    """These settings give a simulated device a guard.

    It checks W_g and leaves the update alone, so it is the channel's `guard` and not a stage.
    """

    drift: Positive = 0.5
    """How far one unit's weights may move from the shipped ones, as a share of their size."""
    corpus: str = "demo-pairs"
    """Public speech that the model must still recognize, or `none`."""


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
