"""A server of your own: `fedasr audit --server my_server:Silencing --cohort 4 ...`."""

from collections.abc import Mapping
from typing import Any

import torch

import fedasr


class Silencing(fedasr.Server):
    """Sends the rest of a secure sum a model whose output layer is zero.

    No gradient then reaches their earlier layers, so the sum of those is the target's alone.
    """

    note = "The other devices were sent a zero output layer."

    def to_others(self, broadcast: Any) -> Mapping[str, torch.Tensor]:
        is_output = broadcast.model.layout.is_output
        return {n: 0 * t if is_output(n) else t for n, t in broadcast.weights.items()}
