"""Attention for CPUs, where PyTorch's own is slow.

It has no fused kernel with dropout. The fallback keeps three score matrices for each head and
layer, 7 GB for half a minute of speech, and spends most of its time drawing the masks. Without
dropout, its fused kernel takes three times as long in bfloat16 as plain matrix products do.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface, AttentionMaskInterface

_NAME = "fedasr_lean"
_MASK_LEVELS = 2**16
# From this many frames on, the scores are recomputed in the backward pass instead of kept.
_LONG = 400
_ROWS_AT_ONCE = 256
_WHISPERS_FRAMES = 1500


def use_lean_attention(network: Any) -> None:
    if network.config._attn_implementation == "sdpa":
        AttentionInterface.register(_NAME, lean_attention)
        AttentionMaskInterface.register(_NAME, AttentionMaskInterface()["sdpa"])
        network.set_attn_implementation(_NAME)


def lean_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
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
        attended = _attend(query, key, value, dropout, np.random.SFC64(seed))
    else:
        attended = _InBlocks.apply(query, key, value, dropout, seed)
    return attended.transpose(1, 2).contiguous(), None


class _InBlocks(torch.autograd.Function):
    """A few rows of one head at a time.

    Nothing outlives its block. Otherwise the heap is left full of gaps, by gigabytes a layer.
    """

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(context: Any, *arguments: Any) -> torch.Tensor:
        query, key, value, context.dropout, context.seed = arguments
        context.save_for_backward(query, key, value)
        output = value.new_empty((*query.shape[:3], value.shape[3]))
        for head, rows, bits in _blocks(query, context.seed):
            block = query[:, head, rows], key[:, head], value[:, head]
            output[:, head, rows] = _attend(*block, context.dropout, bits)
        return output

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(context: Any, *errors: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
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


def _blocks(query: torch.Tensor, seed: int) -> Iterator[tuple[int, slice, np.random.SFC64]]:
    """Each head has one stream of random bits, which its blocks draw from in turn."""
    for head in range(query.shape[1]):
        bits = np.random.SFC64(seed + head)
        for start in range(0, query.shape[2], _ROWS_AT_ONCE):
            yield head, slice(start, start + _ROWS_AT_ONCE), bits


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    dropout: float,
    bits: np.random.SFC64,
) -> torch.Tensor:
    weights = torch.softmax(query @ key.transpose(-1, -2), dim=-1)
    draws = bits.random_raw(math.ceil(weights.numel() / 4)).view(np.uint16)
    kept = draws[: weights.numel()] >= round(dropout * _MASK_LEVELS)
    mask = torch.from_numpy(kept.view(np.uint8)).view(weights.shape).to(weights.dtype)
    return (weights * mask) @ (value / (1 - dropout))
