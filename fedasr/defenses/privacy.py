"""Clipping, the Gaussian mechanism that builds on it, and secure aggregation."""

import math
from collections import defaultdict
from functools import cache

import numpy as np
import torch
from pydantic import Field

from fedasr.defense import Update
from fedasr.defenses.built_in import BuiltIn, Encoding, Positive
from fedasr.guarantee import Guarantee

_ASSUMED = [
    "the server learns nothing from example counts, metrics or who takes part",
    "the noise is secret and exactly Gaussian",
]


def clipped(update: Update, norm: float) -> Update:
    """New tensors whose joint L2 norm is at most `norm`."""
    # float32 sums of millions of equal squares fall short, and a privacy bound rests on this one.
    lengths = [torch.linalg.vector_norm(t, dtype=torch.float64) for t in update.values()]
    scale = norm / torch.stack(lengths).norm().clamp(min=norm)
    return {name: tensor * scale.float() for name, tensor in update.items()}


class Clip(BuiltIn):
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
    """All that a speaker sends is (epsilon, delta)-private, whatever the server does."""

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
    def guarantee(self) -> Guarantee:
        return Guarantee(
            epsilon=self.epsilon, delta=self.delta, updates=self.updates, cohort=1, assumes=_ASSUMED
        )

    def alter_update(self, update: Update, rng: np.random.Generator) -> Update:
        noisy = clipped(update, self.norm)
        for tensor in noisy.values():
            noise = torch.from_numpy(rng.standard_normal(tensor.numel(), dtype=np.float32))
            tensor.add_(noise.view(tensor.shape).to(tensor.device), alpha=self.deviation)
        return noisy

    def encoding(self, before: Encoding) -> Encoding:
        return Encoding()


class DistributedDp(LocalDp):
    """Each member of a cohort adds a share of the noise. Only their secure sum is private."""

    cohort: int = Field(ge=1)

    @property
    def deviation(self) -> float:
        return super().deviation / math.sqrt(self.cohort)

    @property
    def guarantee(self) -> Guarantee:
        summed = f"each secure sum has {self.cohort} or more honest speakers, weighted equally"
        changes = {"cohort": self.cohort, "assumes": [*_ASSUMED, summed]}
        return super().guarantee.model_copy(update=changes)


class SecureAggregation(BuiltIn):
    """Done by the clients together, so it becomes the channel's `cohort` and not a stage."""

    cohort: int = Field(ge=2)
