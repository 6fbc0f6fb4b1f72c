"""What all traps share: the interface, and gradients that an optimizer passes on in proportion."""

from abc import ABC, abstractmethod

import numpy as np
import torch

from fedasr.models.weights import Weights
from fedasr.training.local_training import LocalTraining

ADAM_EPSILON = 1e-8
_FAINT = 1 / 30
_SGD_STEP = 3e-7


class Trap(ABC):
    """A trap is an altered W_g, with the way to read sound from an update that started there."""

    weights: Weights
    built_for: str
    """A sentence on the training that it expects. Its failure under any other shows little."""

    def rebuild(self, delta: Weights) -> np.ndarray:
        """Return 16 kHz mono sound from W_s - `weights`. It is silent if nothing can be read."""
        samples = np.nan_to_num(self._read(delta), posinf=0, neginf=0)
        return (samples / np.abs(samples).max(initial=1)).astype(np.float32)

    @abstractmethod
    def _read(self, delta: Weights) -> np.ndarray:
        """Return the samples at any volume."""


def faint_gradient(training: LocalTraining) -> tuple[float, float]:
    """Return a gradient that the optimizer does not flatten to its sign, and the step for it.

    Adam's first step is lr g / (|g| + epsilon), so it keeps the size of a gradient below epsilon.
    """
    if training.optimizer == "sgd":
        return _SGD_STEP / training.lr, _SGD_STEP
    return _FAINT * ADAM_EPSILON, _FAINT * training.lr


def gradient_of(change: torch.Tensor, training: LocalTraining) -> torch.Tensor:
    """Return what a tensor's change says of its gradient, up to a common factor."""
    steps = change.cpu().double().nan_to_num(0, 0, 0) / -(training.lr * max(training.steps, 1))
    return steps if training.optimizer == "sgd" else steps / (1 - steps.abs()).clamp(min=1e-3)


def zeroed(weights: Weights) -> dict[str, torch.Tensor]:
    """Return a model of zeros, in which only the paths that a trap lays carry a gradient."""
    return {name: torch.zeros_like(tensor, device="cpu") for name, tensor in weights.items()}


def in_bfloat16(tensor: torch.Tensor) -> torch.Tensor:
    """Round as autocast will. This also hides the last bits, in which processes can differ."""
    return tensor.bfloat16().float()
