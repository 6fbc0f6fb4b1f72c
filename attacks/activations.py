"""Attacks on the activations that an update carries.

A layer's gradient is a sum of outer products of its input and its error. Laid out with one row for
each input channel, an update therefore tells how strong the channels were and which fired together.
"""

import torch

from attacks.featurizer import Featurizer, Stack
from attacks.ridge import LinearRidge
from fedasr.models.layout import MOST_CHANNELS

_TINY = 1e-30
_EIGENVALUE_FLOOR = 0.1
_CHANNELS_SAMPLED, _ABOVE_CHANCE = 128, 2


class Channels(Featurizer):
    """This attack reads the log energy of each input channel, relative to the others."""

    def featurize_stack(self, stack: Stack) -> torch.Tensor | None:
        if len(stack.shape) < 2:
            return None
        energy = stack.delta.square().sum(1).view(len(stack.delta), stack.shape[1], -1).sum(2)
        log_energy = energy.add(_TINY).log()
        return (log_energy - log_energy.mean(1, keepdim=True)) * energy.any(1, keepdim=True)


class Gram(Featurizer):
    """This attack reads inner products between the input channels nearest the audio."""

    def featurize_stack(self, stack: Stack) -> torch.Tensor | None:
        if not stack.front_end:
            return None
        rows = _by_input_channel(stack.delta, MOST_CHANNELS)
        return _upper_triangle(rows @ rows.mT)


class Vectors(Featurizer):
    """This attack reads the direction in which each bias, norm gain and low-rank adapter moved."""

    def featurize_stack(self, stack: Stack) -> torch.Tensor | None:
        if len(stack.shape) != 1 and not stack.layout.is_adapter(stack.name):
            return None
        return torch.nn.functional.normalize(stack.delta.flatten(1), dim=1, eps=_TINY)


class Signs(Featurizer):
    """This attack reads how the signs of the input channels correlate, nearest the audio.

    Signs are what SGD and Adam have in common, so the optimizer and the step size drop out.
    """

    max_channels = 512

    def reads(self, stack: Stack) -> bool:
        return stack.front_end

    def featurize_stack(self, stack: Stack) -> torch.Tensor | None:
        if not self.reads(stack):
            return None
        signs = _by_input_channel(stack.delta, self.max_channels).sign()
        agreement = signs @ signs.mT
        counts = _diagonals(agreement).clamp(min=1).sqrt()
        # In units of the floor, which goes in first: a head's gradient is of rank one, and on a
        # matrix that singular the decomposition fails.
        correlation = agreement / (counts[:, None] * _EIGENVALUE_FLOOR) / counts[..., None]
        _diagonals(correlation).add_(1)
        # A few frames with a large error dominate. The matrix logarithm lets the others be heard.
        eigenvalues, basis = torch.linalg.eigh(correlation)
        logarithm = (basis * eigenvalues.clamp(min=1).log()[:, None]) @ basis.mT
        return _upper_triangle(logarithm).half()


class DeepSigns(Signs):
    """This attack reads the same signs at the input of each encoder layer's feed-forward block."""

    max_channels = 256

    def reads(self, stack: Stack) -> bool:
        return _opens_feed_forward(stack)


class Cross(Featurizer):
    """This attack reads products of different input channels, where `signs` and `deep-signs` read.

    Independent noise adds nothing to them on average, unlike to a channel's own energy or to a
    logarithm. So they point the same way with noise as without, and clean shadows serve.
    """

    max_channels = 384

    def featurize_stack(self, stack: Stack) -> torch.Tensor | None:
        if not (stack.front_end or _opens_feed_forward(stack)):
            return None
        rows = _by_input_channel(stack.delta, self.max_channels)
        products = rows @ rows.mT
        products /= _diagonals(products).mean(1).clamp(min=_TINY)[:, None, None]
        _diagonals(products).zero_()
        return _upper_triangle(products).half()

    def classifier(self) -> LinearRidge:
        return LinearRidge()


def looks_like_noise(delta: torch.Tensor) -> bool:
    """A gradient's input channels move together. Those of added noise agree only by chance."""
    signs = _by_input_channel(delta[None], _CHANNELS_SAMPLED)[0].sign()
    agreement, overlap = signs @ signs.T, signs.abs() @ signs.abs().T
    return bool(agreement.triu(1).square().sum() < _ABOVE_CHANCE * overlap.triu(1).sum())


def _opens_feed_forward(stack: Stack) -> bool:
    return stack.layout.is_deep(stack.name, stack.shape)


def _by_input_channel(deltas: torch.Tensor, most: int) -> torch.Tensor:
    return deltas[:, :, :most].transpose(1, 2).flatten(2)


def _diagonals(matrices: torch.Tensor) -> torch.Tensor:
    return matrices.diagonal(dim1=1, dim2=2)


def _upper_triangle(matrices: torch.Tensor) -> torch.Tensor:
    rows, columns = torch.triu_indices(*matrices.shape[1:], device=matrices.device)
    return matrices[:, rows, columns]
