"""The same gradient in less memory, for long recordings."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from fedasr.hardware.machine import trim_freed_memory

_FRAMES_A_PIECE = 200

_recomputed = partial(checkpoint, use_reentrant=False)


@contextmanager
def recomputing(network: Any) -> Iterator[None]:
    """Layers that run meanwhile keep only their inputs, and run again in the backward pass.

    The library's own switch has no effect in eval mode.
    """
    front_end = getattr(network.base_model, "feature_extractor", None)
    convolutions = getattr(front_end, "conv_layers", ())
    forwards: dict[Any, Callable[..., Any]] = {
        module: partial(_recomputed, _trimming(module.forward))
        for module in network.modules()
        if isinstance(module, GradientCheckpointingLayer) and module not in convolutions
    }
    if convolutions:
        forwards[front_end] = partial(_in_pieces, convolutions)
    # A defense may have put a forward of its own there.
    forwards = {module: f for module, f in forwards.items() if "forward" not in vars(module)}
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module in forwards:
            del module.forward


def _trimming(forward: Callable[..., Any]) -> Callable[..., Any]:
    """The gaps that one layer's attention leaves in the heap are too small for the next one's."""

    def run(*args: Any, **kwargs: Any) -> Any:
        trim_freed_memory()
        return forward(*args, **kwargs)

    return run


def _in_pieces(layers: Any, waveform: torch.Tensor) -> torch.Tensor:
    """The convolutions of Wav2Vec2, a few seconds at a time. The first gives 7 MB a second."""
    first, waveform = layers[0], waveform[:, None]
    is_across_time = isinstance(getattr(first, "layer_norm", None), torch.nn.GroupNorm)
    normalization = _normalization(first, waveform) if is_across_time else None

    def hear(piece: torch.Tensor) -> torch.Tensor:
        if normalization is None:
            hidden = first(piece)
        else:
            hidden, (scale, shift) = first.conv(piece), normalization
            hidden = first.activation(torch.addcmul(shift, hidden, scale).to(hidden.dtype))
        for layer in layers[1:]:
            hidden = layer(hidden)
        return hidden

    pieces = _pieces(waveform, [layer.conv for layer in layers], _FRAMES_A_PIECE)
    return torch.cat([_recomputed(hear, piece) for piece in pieces], dim=2)


def _normalization(layer: Any, waveform: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The scale and shift with which Wav2Vec2-Base normalizes each channel over all frames."""

    def sums(piece: torch.Tensor) -> torch.Tensor:
        hidden = layer.conv(piece).float()
        return torch.stack([hidden.sum(2), hidden.square().sum(2)])

    frames = (waveform.shape[2] - layer.conv.kernel_size[0]) // layer.conv.stride[0] + 1
    pieces = _pieces(waveform, [layer.conv], 64 * _FRAMES_A_PIECE)
    mean, square = torch.stack([_recomputed(sums, piece) for piece in pieces]).sum(0) / frames
    norm = layer.layer_norm
    scale = norm.weight * ((square - mean**2).clamp(min=0) + norm.eps).rsqrt()
    return scale[..., None], (norm.bias - mean * scale)[..., None]


def _pieces(waveform: torch.Tensor, convolutions: list[Any], frames: int) -> list[torch.Tensor]:
    """Overlapping so that each gives so many frames, and together they give every frame once."""
    stride, reach = math.prod(each.stride[0] for each in convolutions), 1
    for each in reversed(convolutions):
        reach = (reach - 1) * each.stride[0] + each.kernel_size[0]
    starts = range(0, waveform.shape[2] - reach + 1, frames * stride)
    return [waveform[..., start : start + (frames - 1) * stride + reach] for start in starts]
