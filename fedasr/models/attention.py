"""Attention with dropout for CPUs.

PyTorch has no fused CPU kernel for it. The fallback keeps three score matrices for each head and
layer, 7 GB for half a minute of speech, and spends most of its time drawing the masks.
"""

from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

_NAME = "fedasr_lean"
_MASK_LEVELS = 2**16
# From this many frames on, a head's scores are recomputed in the backward pass instead of kept.
_LONG = 400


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
    if query.is_cuda or not dropout or attention_mask is not None or module.is_causal:
        return AttentionInterface()["sdpa"](
            module, query, key, value, attention_mask, dropout=dropout, scaling=scaling, **options
        )
    query = query * (scaling or query.shape[-1] ** -0.5)
    seed = int(torch.randint(2**62, ()))
    if query.shape[2] < _LONG:
        return _attend(query, key, value, dropout, seed).transpose(1, 2).contiguous(), None
    heads = zip(query.unbind(1), key.unbind(1), value.unbind(1), strict=True)
    outputs = [
        checkpoint(_attend, *head, dropout, seed + i, use_reentrant=False, preserve_rng_state=False)
        for i, head in enumerate(heads)
    ]
    return torch.stack(outputs, dim=2), None


def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, dropout: float, seed: int
) -> torch.Tensor:
    weights = torch.softmax(query @ key.transpose(-1, -2), dim=-1)
    draws = np.random.SFC64(seed).random_raw(weights.numel() // 4 + 1).view(np.uint16)
    kept = draws[: weights.numel()] >= round(dropout * _MASK_LEVELS)
    mask = torch.from_numpy(kept.view(np.uint8)).view(weights.shape).to(weights.dtype)
    return (weights * mask) @ (value / (1 - dropout))
