"""Attacks on the activations that an update carries.

A layer's gradient is a sum of outer products of its input and its error. Laid out with one row for
each input channel, an update therefore tells how strong the channels were and which fired together.
"""

import torch

from attacks.featurizer import Featurizer, TensorUpdate
from attacks.ridge import LinearRidge
from fedasr.models.layout import MOST_CHANNELS

_TINY = 1e-30
_EIGENVALUE_FLOOR = 0.1
_CHANNELS_SAMPLED, _ABOVE_CHANCE = 128, 2


class Channels(Featurizer):
    """This attack reads the log energy of each input channel, relative to the others."""

    def featurize(self, tensor: TensorUpdate) -> torch.Tensor | None:
        if tensor.before.ndim < 2:
            return None
        energy = tensor.delta.square().sum(0).reshape(tensor.before.shape[1], -1).sum(1)
        log_energy = energy.add(_TINY).log()
        return (log_energy - log_energy.mean()) * energy.any()


class Gram(Featurizer):
    """This attack reads inner products between the input channels nearest the audio."""

    def featurize(self, tensor: TensorUpdate) -> torch.Tensor | None:
        if not tensor.front_end:
            return None
        rows = _by_input_channel(tensor.delta[:, :MOST_CHANNELS])
        return _upper_triangle(rows @ rows.T)


class Vectors(Featurizer):
    """This attack reads the direction in which each bias, norm gain and low-rank adapter moved."""

    def featurize(self, tensor: TensorUpdate) -> torch.Tensor | None:
        if tensor.before.ndim != 1 and not tensor.layout.is_adapter(tensor.name):
            return None
        return torch.nn.functional.normalize(tensor.delta.flatten(), dim=0, eps=_TINY)


class Signs(Featurizer):
    """This attack reads how the signs of the input channels correlate, nearest the audio.

    Signs are what SGD and Adam have in common, so the optimizer and the step size drop out.
    """

    max_channels = 512

    def reads(self, tensor: TensorUpdate) -> bool:
        return tensor.front_end

    def featurize(self, tensor: TensorUpdate) -> torch.Tensor | None:
        if not self.reads(tensor):
            return None
        signs = _by_input_channel(tensor.delta[:, : self.max_channels]).sign()
        agreement = signs @ signs.T
        counts = agreement.diagonal().clamp(min=1).sqrt()
        # In units of the floor, which goes in first: a head's gradient is of rank one, and on a
        # matrix that singular the decomposition fails.
        correlation = agreement / (counts * _EIGENVALUE_FLOOR) / counts[:, None]
        correlation.diagonal().add_(1)
        # A few frames with a large error dominate. The matrix logarithm lets the others be heard.
        eigenvalues, basis = torch.linalg.eigh(correlation)
        logarithm = (basis * eigenvalues.clamp(min=1).log()) @ basis.T
        return _upper_triangle(logarithm).half()


class DeepSigns(Signs):
    """This attack reads the same signs at the input of each encoder layer's feed-forward block."""

    max_channels = 256

    def reads(self, tensor: TensorUpdate) -> bool:
        return _opens_feed_forward(tensor)


class Cross(Featurizer):
    """This attack reads products of different input channels, where `signs` and `deep-signs` read.

    Independent noise adds nothing to them on average, unlike to a channel's own energy or to a
    logarithm. So they point the same way with noise as without, and clean shadows serve.
    """

    max_channels = 384

    def featurize(self, tensor: TensorUpdate) -> torch.Tensor | None:
        if not (tensor.front_end or _opens_feed_forward(tensor)):
            return None
        rows = _by_input_channel(tensor.delta[:, : self.max_channels])
        products = rows @ rows.T
        products /= products.diagonal().mean().clamp(min=_TINY)
        return _upper_triangle(products.fill_diagonal_(0)).half()

    def classifier(self) -> LinearRidge:
        return LinearRidge()


def looks_like_noise(delta: torch.Tensor) -> bool:
    """A gradient's input channels move together. Those of added noise agree only by chance."""
    signs = _by_input_channel(delta[:, :_CHANNELS_SAMPLED]).sign()
    agreement, overlap = signs @ signs.T, signs.abs() @ signs.abs().T
    return bool(agreement.triu(1).square().sum() < _ABOVE_CHANCE * overlap.triu(1).sum())


def _opens_feed_forward(tensor: TensorUpdate) -> bool:
    return tensor.layout.is_deep(tensor.name, tensor.before.shape)


def _by_input_channel(delta: torch.Tensor) -> torch.Tensor:
    return delta.transpose(0, 1).flatten(1)


def _upper_triangle(matrix: torch.Tensor) -> torch.Tensor:
    rows, columns = torch.triu_indices(len(matrix), len(matrix), device=matrix.device)
    return matrix[rows, columns]
