"""Bounding the length of an update."""

from collections import defaultdict

import numpy as np
import torch

from fedasr.defense import Update
from fedasr.defenses.options import BuiltIn, Positive
from fedasr.models.layout import layer_of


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
            groups[(layer_of(name) or name) if self.per_layer else ""][name] = tensor
        return {n: t for group in groups.values() for n, t in clipped(group, self.norm).items()}
