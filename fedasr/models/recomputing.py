"""The same gradient in less memory, for long recordings."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer


@contextmanager
def recomputing(network: Any) -> Iterator[None]:
    """Layers that run meanwhile keep only their inputs, and run again in the backward pass.

    The library's own switch has no effect in eval mode.
    """
    layers = [
        module
        for module in network.modules()
        if isinstance(module, GradientCheckpointingLayer) and "forward" not in vars(module)
    ]
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward
