"""What a trap is, and the parts that all traps are built from."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch

from fedasr.models.weights import Weights
from fedasr.training.local_training import LocalTraining

ADAM_EPSILON = 1e-8
_FAINT = 1 / 30
_SGD_STEP = 3e-7


class DoesNotFit(Exception):
    """A trap raises this as it is built, if the model lacks the room or the trained tensors."""


class Trap(ABC):
    """A trap is an altered W_g, with the way to read sound from an update that started there."""

    weights: Weights
    built_for: str
    """A sentence on the training that it expects. Its failure under any other shows little."""

    def rebuild(self, delta: Weights) -> np.ndarray:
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
    steps = change.cpu().double().nan_to_num(0, 0, 0) / -(training.lr * max(training.steps, 1))
    return steps if training.optimizer == "sgd" else steps / (1 - steps.abs()).clamp(min=1e-3)


def zeroed(weights: Weights) -> dict[str, torch.Tensor]:
    """Return a model of zeros, in which only the paths that a trap lays carry a gradient."""
    return {name: torch.zeros_like(tensor, device="cpu") for name, tensor in weights.items()}


def in_bfloat16(tensor: torch.Tensor) -> torch.Tensor:
    """Round as autocast will. This also hides the last bits, in which processes can differ."""
    return tensor.bfloat16().float()


_ITERATIONS, _MOMENTUM = 48, 0.9
# Whisper's features are log10(power) / 4 + 1, with a floor 80 dB below their peak.
_LOUDEST, _RANGE = 2.0, 2.0
_ABOVE_FLOOR, _SILENT = 0.1, -1.4
_FEWEST_FRAMES = 4


def sound_of(features: torch.Tensor, extractor: Any) -> np.ndarray:
    """Return samples whose features, as bands by frames, are these. Trailing silence is cut."""
    features = features.float().nan_to_num(-_LOUDEST).clamp(-_LOUDEST, _LOUDEST)
    floor = max(float(features.max()) - _RANGE, float(features.mean(0).min()), _SILENT)
    audible = ((features - floor).clamp(min=0).square().mean(0) > _ABOVE_FLOOR**2).nonzero()
    if len(audible) < _FEWEST_FRAMES:
        return np.zeros(_FEWEST_FRAMES * extractor.hop_length)
    power = 10 ** (4 * features[:, : int(audible[-1]) + 1] - 4)
    filters = torch.from_numpy(extractor.mel_filters).float()
    shares = filters / filters.sum(1, keepdim=True).clamp(min=1e-12)
    framing = extractor.n_fft, extractor.hop_length, None, torch.hann_window(extractor.n_fft)

    def with_true_bands(spectrum: torch.Tensor) -> torch.Tensor:
        """Only each band's power is known, so the detail within a band is left free."""
        bands = filters.T @ (spectrum.real.square() + spectrum.imag.square())
        return spectrum * (shares @ (power / bands.clamp(min=1e-20)).sqrt())

    generator = torch.Generator().manual_seed(0)
    shape = len(filters), power.shape[1]
    spectrum = previous = with_true_bands(
        torch.randn(shape, dtype=torch.cfloat, generator=generator)
    )
    for _ in range(_ITERATIONS):
        samples = torch.istft(with_true_bands(spectrum), *framing)
        consistent = torch.stft(samples, *framing, return_complex=True)
        spectrum, previous = consistent + _MOMENTUM * (consistent - previous), consistent
    return samples.numpy()
