"""A defense that alters the model, and does not stop the attacks: --defense centering:Center

A matrix's gradient is the sum over frames of error times input, so it carries the utterance's
average input and each channel's spread. Here the forward pass is unchanged, and the gradient is
formed from inputs that have neither.
"""

from functools import partial
from typing import Any

import torch

from fedasr import Defense

_SPREAD_FLOOR = 0.1


class Center(Defense):
    """Trains only the linear layers' matrices. The other tensors' gradients stay as telling."""

    def alter_model(self, network: Any) -> None:
        embeddings = [m.weight for m in network.modules() if isinstance(m, torch.nn.Embedding)]
        layers = [
            module
            for module in network.modules()
            if isinstance(module, torch.nn.Linear)
            and module.weight.requires_grad
            and not any(module.weight is tied for tied in embeddings)
        ]
        network.requires_grad_(False)
        for layer in layers:
            layer.weight.requires_grad_(True)
            layer.forward = partial(_forward, layer)


def standardized(frames: torch.Tensor) -> torch.Tensor:
    """Each channel with a mean of zero, and with about the same spread as the others."""
    centered = frames.float() - frames.float().mean(0)
    spread = centered.square().mean(0).sqrt()
    typical = spread.mean().clamp(min=1e-12)
    return (centered * (typical / (spread + _SPREAD_FLOOR * typical))).to(frames.dtype)


def _forward(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    if not torch.is_grad_enabled():
        return torch.nn.functional.linear(inputs, layer.weight, layer.bias)
    return _CenteredLinear.apply(inputs, layer.weight, layer.bias)


class _CenteredLinear(torch.autograd.Function):
    """Both gradients are formed in one step, as the weight may move once it has its own."""

    @staticmethod
    def forward(
        context: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        outputs = torch.nn.functional.linear(inputs, weight, bias)
        context.save_for_backward(inputs.to(outputs.dtype), weight.to(outputs.dtype))
        # Wav2Vec2 masks this in place, which autograd allows for a copy and not for a view.
        return outputs.clone()

    @staticmethod
    def backward(context: Any, *errors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        (inputs, weight), (error,) = context.saved_tensors, errors
        gradient = error.flatten(0, -2).T @ standardized(inputs.flatten(0, -2))
        return error @ weight, gradient.float(), None
