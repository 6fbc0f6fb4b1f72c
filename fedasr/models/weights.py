"""A model's weights as they travel: `named_parameters()` in float32."""

import hashlib
from collections.abc import Mapping

import torch

Weights = Mapping[str, torch.Tensor]


def weights_of(network: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Views, not copies. Unlike `state_dict()`, a tied tensor appears once."""
    return {name: parameter.detach() for name, parameter in network.named_parameters()}


def load_weights(network: torch.nn.Module, weights: Weights) -> None:
    for name, tensor in weights_of(network).items():
        tensor.copy_(weights[name])


def hash_weights(weights: Weights) -> str:
    content = hashlib.sha256()
    for name, tensor in weights.items():
        content.update(f"{name}{tuple(tensor.shape)}".encode())
        content.update(tensor.cpu().contiguous().numpy().data)
    return content.hexdigest()


class RunningMean:
    """FedAvg in constant memory. It sums differences from W_g, which rounding treats kindly."""

    def __init__(self, start: Weights) -> None:
        self._start = start
        self._sums: dict[str, torch.Tensor] = {}
        self.total_weight = 0.0

    def add(self, weights: Weights, weight: float) -> None:
        for name, start in self._start.items():
            delta = weights[name].to(start.device) - start
            if name in self._sums:
                self._sums[name].add_(delta, alpha=weight)
            else:
                self._sums[name] = delta.mul_(weight)
        self.total_weight += weight

    def finish(self) -> dict[str, torch.Tensor]:
        """The mean, built in the memory of the sums."""
        sums, self._sums = self._sums, {}
        return {n: total.div_(self.total_weight).add_(self._start[n]) for n, total in sums.items()}
