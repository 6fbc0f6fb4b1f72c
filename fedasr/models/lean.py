"""The same gradients in less time and memory: attention for CPUs, and recomputed layers."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.random import SFC64
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.modeling_layers import GradientCheckpointingLayer

from fedasr.hardware.machine import trim_freed_memory

_NAME = "fedasr_lean"
_MASK_LEVELS = 2**16
# From this many frames on, the scores are recomputed in the backward pass instead of kept.
_LONG = 400
_ROWS_AT_ONCE = 256
_WHISPERS_FRAMES = 1500
_FRAMES_A_PIECE = 200

_recomputed = partial(checkpoint, use_reentrant=False)


def use_lean_attention(network: Any) -> None:
    """PyTorch has no fused CPU kernel with dropout.

    Its fallback keeps three score matrices for each head and layer, 7 GB for half a minute of
    speech, and spends most of its time drawing the masks. Without dropout, its fused kernel takes
    three times as long in bfloat16 as plain matrix products do.
    """
    if network.config._attn_implementation == "sdpa":
        AttentionInterface.register(_NAME, lean_attention)
        AttentionMaskInterface.register(_NAME, AttentionMaskInterface()["sdpa"])
        network.set_attn_implementation(_NAME)


def lean_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, head, frame, channel) and returns (batch, frame, head, channel)."""
    # A mask, or a bias such as that of relative positions.
    alters_scores = any(map(torch.is_tensor, (attention_mask, *options.values())))
    is_plain_faster = query.dtype == torch.bfloat16 and _LONG <= query.shape[2] <= _WHISPERS_FRAMES
    if query.is_cuda or not (dropout or is_plain_faster) or alters_scores or module.is_causal:
        return AttentionInterface()["sdpa"](
            module, query, key, value, attention_mask, dropout=dropout, scaling=scaling, **options
        )
    query = query * (scaling or query.shape[-1] ** -0.5)
    if not dropout:
        # A head at a time, so that its scores stay in the cache.
        heads = zip(*(each.flatten(0, 1) for each in (query, key, value)), strict=True)
        attended = torch.stack([torch.softmax(q @ k.T, dim=-1) @ v for q, k, v in heads])
        return attended.unflatten(0, query.shape[:2]).transpose(1, 2).contiguous(), None
    seed = int(torch.randint(2**62, ()))
    if query.shape[2] < _LONG:
        attended = _attend(query, key, value, dropout, SFC64(seed))
    else:
        attended = _InBlocks.apply(query, key, value, dropout, seed)
    return attended.transpose(1, 2).contiguous(), None


class _InBlocks(torch.autograd.Function):
    """A few rows of one head at a time.

    Nothing outlives its block. Otherwise the heap is left full of gaps, by gigabytes a layer.
    """

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(context: Any, *arguments: Any) -> Tensor:
        query, key, value, context.dropout, context.seed = arguments
        context.save_for_backward(query, key, value)
        output = value.new_empty((*query.shape[:3], value.shape[3]))
        for head, rows, bits in _blocks(query, context.seed):
            block = query[:, head, rows], key[:, head], value[:, head]
            output[:, head, rows] = _attend(*block, context.dropout, bits)
        return output

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(context: Any, *errors: Tensor) -> tuple[Tensor | None, ...]:
        inputs = context.saved_tensors
        totals = [torch.zeros_like(each, dtype=torch.float32) for each in inputs]
        for head, rows, bits in _blocks(inputs[0], context.seed):
            spans = rows, slice(None), slice(None)
            block = [
                t[:, head, s].detach().requires_grad_() for t, s in zip(inputs, spans, strict=True)
            ]
            with torch.enable_grad():
                output = _attend(block[0], block[1], block[2], context.dropout, bits)
            gradients = torch.autograd.grad(output, block, errors[0][:, head, rows])
            for total, span, gradient in zip(totals, spans, gradients, strict=True):
                total[:, head, span] += gradient
        return *totals, None, None


def _blocks(query: Tensor, seed: int) -> Iterator[tuple[int, slice, SFC64]]:
    """Each head has one stream of random bits, which its blocks draw from in turn."""
    for head in range(query.shape[1]):
        bits = SFC64(seed + head)
        for start in range(0, query.shape[2], _ROWS_AT_ONCE):
            yield head, slice(start, start + _ROWS_AT_ONCE), bits


def _attend(query: Tensor, key: Tensor, value: Tensor, dropout: float, bits: SFC64) -> Tensor:
    weights = torch.softmax(query @ key.transpose(-1, -2), dim=-1)
    draws = bits.random_raw(math.ceil(weights.numel() / 4)).view(np.uint16)
    kept = draws[: weights.numel()] >= round(dropout * _MASK_LEVELS)
    mask = torch.from_numpy(kept.view(np.uint8)).view(weights.shape).to(weights.dtype)
    return (weights * mask) @ (value / (1 - dropout))


@contextmanager
def recomputing(network: Any) -> Iterator[None]:
    """Layers that run meanwhile keep only their inputs, and run again in the backward pass.

    The library's own switch has no effect in eval mode.
    """
    front_end = getattr(network.base_model, "feature_extractor", None)
    convolutions = getattr(front_end, "conv_layers", ())
    forwards: dict[Any, Callable[..., Any]] = {
        module: partial(_recomputed, partial(_after_trimming, module.forward))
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


def _after_trimming(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The gaps that one layer's attention leaves in the heap are too small for the next one's."""
    trim_freed_memory()
    return forward(*args, **kwargs)


def _in_pieces(layers: Any, waveform: Tensor) -> Tensor:
    """The convolutions of Wav2Vec2, a few seconds at a time. The first gives 7 MB a second."""
    first, waveform = layers[0], waveform[:, None]
    is_across_time = isinstance(getattr(first, "layer_norm", None), torch.nn.GroupNorm)
    normalization = _normalization(first, waveform) if is_across_time else None

    def hear(piece: Tensor) -> Tensor:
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


def _normalization(layer: Any, waveform: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and shift with which Wav2Vec2-Base normalizes each channel over all frames."""

    def sums(piece: Tensor) -> Tensor:
        hidden = layer.conv(piece).float()
        return torch.stack([hidden.sum(2), hidden.square().sum(2)])

    frames = (waveform.shape[2] - layer.conv.kernel_size[0]) // layer.conv.stride[0] + 1
    pieces = _pieces(waveform, [layer.conv], 64 * _FRAMES_A_PIECE)
    mean, square = torch.stack([_recomputed(sums, piece) for piece in pieces]).sum(0) / frames
    norm = layer.layer_norm
    scale = norm.weight * ((square - mean**2).clamp(min=0) + norm.eps).rsqrt()
    return scale[..., None], (norm.bias - mean * scale)[..., None]


def _pieces(waveform: Tensor, convolutions: list[Any], frames: int) -> list[Tensor]:
    """Overlapping so that each gives so many frames, and together they give every frame once."""
    stride, reach = math.prod(each.stride[0] for each in convolutions), 1
    for each in reversed(convolutions):
        reach = (reach - 1) * each.stride[0] + each.kernel_size[0]
    starts = range(0, waveform.shape[2] - reach + 1, frames * stride)
    return [waveform[..., start : start + (frames - 1) * stride + reach] for start in starts]
