"""Defenses of the finished update: clipping, noise, secure aggregation and compression."""

import math
from collections import defaultdict
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from pydantic import Field
from torch.linalg import vector_norm

from fedasr.defenses.defense import BuiltIn, Encoding, Positive, Update
from fedasr.defenses.guarantee import ASSUMED, Guarantee
from fedasr.hardware.machine import map_tensors, pieces

LEVELS = 2**22
"""A secure sum rounds each value to one of so many."""
COARSEST_STEP = 0.5
"""The most that rounding may move between two values, in deviations of one device's noise."""
# A Gaussian value lies further out once in 10^15.
_DEVIATIONS_KEPT = 8


def lengths(update: Update) -> dict[str, torch.Tensor]:
    """Returns each tensor's L2 norm, in float64."""

    def of_tensor(_: str, tensor: torch.Tensor) -> torch.Tensor:
        # float32 sums of millions of equal squares fall short, and a privacy bound rests on this.
        norms = [vector_norm(piece, dtype=torch.float64) for piece in pieces(tensor[None])]
        return torch.stack(norms).norm()

    return map_tensors(of_tensor, update)


def length(update: Update) -> torch.Tensor:
    return torch.stack(list(lengths(update).values())).norm()


def clipped(update: Update, norm: float) -> Update:
    """Returns new tensors whose joint L2 norm is at most `norm`."""
    scale = (norm / length(update).clamp(min=norm)).float()
    # A subnormal scale has so few digits that it could leave twice the norm.
    scale = scale * (scale >= torch.finfo(scale.dtype).tiny)
    return map_tensors(lambda _, tensor: tensor * scale, update)


def add_noise(update: Update, deviation: float, rng: np.random.Generator) -> None:
    """In place. A simulation's generator only seeds quicker ones on the tensors' own device."""
    if not isinstance(rng.bit_generator, np.random.PCG64):
        for tensor in update.values():
            noise = torch.from_numpy(rng.normal(0, deviation, tensor.numel())).view(tensor.shape)
            # Summed in float64 and then rounded, which blurs the gaps in the noise's values.
            tensor.copy_(noise.to(tensor.device).add_(tensor))
        return
    seeds = dict(zip(update, rng.integers(2**63, size=len(update)).tolist(), strict=True))

    def add(name: str, tensor: torch.Tensor) -> None:
        generator = torch.Generator(tensor.device).manual_seed(seeds[name])
        tensor.add_(torch.empty_like(tensor).normal_(0, deviation, generator=generator))

    map_tensors(add, update)


class Clip(BuiltIn):
    """This defense scales an update down, so that its L2 norm is at most `norm`."""

    norm: Positive = 1.0
    per_layer: bool = False
    """Bound each layer by itself. A tensor outside the layers counts as one."""

    def alter_update(self, update: Update, rng: np.random.Generator) -> Update:
        groups: dict[str, Update] = defaultdict(dict)
        for name, tensor in update.items():
            groups[(self._layout.layer_of(name) or name) if self.per_layer else ""][name] = tensor
        return {n: t for group in groups.values() for n, t in clipped(group, self.norm).items()}


@cache
def noise_multiplier(epsilon: float, delta: float, updates: int) -> float:
    """Exact for any epsilon: n Gaussian releases are as private as one with sqrt(n) less noise."""
    # It takes seconds to import, and most audits have no use for it.
    from dp_accounting import get_sigma_gaussian

    return get_sigma_gaussian(epsilon, delta) * math.sqrt(updates)


class LocalDp(BuiltIn):
    """This defense clips each update and adds Gaussian noise to it, on the device.

    All that a speaker sends is (epsilon, delta)-private, whatever the server does.
    """

    epsilon: float = Field(ge=1e-3, le=1e9)
    delta: float = Field(1e-5, ge=1e-15, lt=1)
    norm: Positive = 1.0
    updates: int = Field(1, ge=1)
    """How many updates a speaker sends in all. Epsilon is spent over them."""

    @property
    def deviation(self) -> float:
        # Two speakers' clipped updates can point opposite ways.
        sensitivity = 2 * self.norm
        return sensitivity * noise_multiplier(self.epsilon, self.delta, self.updates)

    @property
    def reach(self) -> float:
        """How far from zero a noisy value can be. Three digits come out alike on any machine."""
        return float(f"{self.norm + _DEVIATIONS_KEPT * self.deviation:.3g}")

    @property
    def is_rounded_away(self) -> bool:
        return 2 * self.reach / LEVELS > COARSEST_STEP * self.deviation

    @property
    def guarantee(self) -> Guarantee:
        return Guarantee(
            epsilon=self.epsilon, delta=self.delta, updates=self.updates, cohort=1, assumes=ASSUMED
        )

    def alter_update(self, update: Update, rng: np.random.Generator) -> Update:
        noisy = clipped(update, self.norm)
        add_noise(noisy, self.deviation, rng)
        return noisy

    def encoding(self, before: Encoding) -> Encoding:
        return Encoding()


class DistributedDp(LocalDp):
    """Each member of a cohort clips, and adds a share of the noise. Only their sum is private."""

    cohort: int = Field(ge=1)

    @property
    def deviation(self) -> float:
        return super().deviation / math.sqrt(self.cohort)

    @property
    def guarantee(self) -> Guarantee:
        summed = f"each aggregate has {self.cohort} or more honest speakers, weighted equally"
        changes = {"cohort": self.cohort, "assumes": [*ASSUMED, summed]}
        return super().guarantee.model_copy(update=changes)


class Summing(BuiltIn):
    """The server sees only a cohort's mean. This sets `Defenses.cohort`, and is no stage."""

    cohort: int = Field(ge=2)
    enrolled: bool = False
    """Only devices with a certificate can join, so a server cannot fake any."""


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
