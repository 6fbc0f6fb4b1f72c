"""The check that a device makes of the weights it receives, before it trains on them.

It makes a cheating server's work harder and proves nothing. Only differential privacy does.
"""

from collections.abc import Collection, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch

from fedasr.errors import InputError
from fedasr.models.model import Model
from fedasr.models.weights import Weights, load_weights

# A tensor that ships near zero, as biases and adapters do, counts as having values of this size.
_LEAST_MATRIX_SIZE, _LEAST_VECTOR_SIZE = 0.02, 1.0
# Honest training on other accents has raised it by over 1. A Whisper that knows nothing has 11.
_LOSS_RISE = 3.0


class Guard:
    """A guard refuses weights that are far from those that the device shipped with.

        guard = fedasr.Guard(shipped, trained=shipped)
        app = fedasr.secure_mod(SPEC, guard=guard).wrap(app)

    It sees no private data, so a refusal tells the server nothing about the user.
    """

    def __init__(
        self,
        shipped: Weights,
        trained: Collection[str],
        model: Model | None = None,
        speech: Sequence[tuple[np.ndarray, str]] = (),
        *,
        network: Any = None,
        drift: float = 0.5,
    ) -> None:
        """`speech` holds public clips at the model's sample rate, each with its transcript.

        Give the `network` if it has other tensors than the model's own, such as adapters. `drift`
        is how far any one unit's weights may move, as a share of their tensor's typical size.
        """
        if unknown := sorted(set(trained) - set(shipped)):
            raise InputError(f"The guard has no shipped weights for the trained {unknown[0]}.")
        if (model is None) != (not speech):
            raise InputError("The guard needs both a model and public speech, or neither.")
        # A caller's tensors are often views of the network that it is about to train.
        self._shipped = {name: t.detach().to("cpu", copy=True) for name, t in shipped.items()}
        self._trained, self._drift, self._model = frozenset(trained), drift, model
        if model:
            self._examples = [model.example(samples, text) for samples, text in speech]
            self._network = (model.load(0) if network is None else deepcopy(network)).cpu().eval()
            self._shipped_loss = self._loss(model, self._shipped)

    def refusal(self, received: Weights) -> str | None:
        """Return why the device must not train on these weights, or None if it may.

        Frozen tensors may be left out, as the device then keeps its own.
        """
        if missing := sorted(self._trained - set(received)):
            return f"the weights lack {missing[0]}"
        for name, tensor in received.items():
            if fault := self._fault(name, tensor.detach().cpu()):
                return f"{name} {fault}"
        if self._model:
            loss = self._loss(self._model, {**self._shipped, **received})
            if not loss <= self._shipped_loss + _LOSS_RISE:
                return (
                    f"the model no longer recognizes public speech: its loss is {loss:.3g}, "
                    f"and was {self._shipped_loss:.3g} as shipped"
                )
        return None

    def _fault(self, name: str, tensor: torch.Tensor) -> str | None:
        shipped = self._shipped.get(name)
        if shipped is None or shipped.shape != tensor.shape:
            return "is not in the shipped model with this shape"
        if name not in self._trained:
            return None if torch.equal(tensor, shipped) else "is frozen, but was changed"
        moved = largest_drift(shipped, tensor)
        if not moved <= self._drift:
            return f"has a unit that moved by {moved:.3g} of its size, and may by {self._drift:g}"
        return None

    @torch.no_grad()
    def _loss(self, model: Model, weights: Weights) -> float:
        load_weights(self._network, weights)
        # Some networks draw random numbers even in eval mode, which would shift the training's.
        with torch.random.fork_rng(devices=[]):
            return float(np.mean([float(model.loss(self._network, e)) for e in self._examples]))


def largest_drift(shipped: torch.Tensor, received: torch.Tensor) -> float:
    """Return how far the most changed unit moved, as a share of the tensor's root mean square.

    A unit is a row or a column of a matrix, or one value of a vector. A trap rewrites a few units
    entirely, which the norm of a whole tensor would hardly show.
    """
    size = float(shipped.float().square().mean().sqrt())
    squares = (received.float() - shipped.float()).square_()
    if shipped.ndim < 2:
        return float(squares.max().sqrt()) / max(size, _LEAST_VECTOR_SIZE)
    squares = squares.reshape(*squares.shape[:2], -1)
    worst = torch.cat([squares.mean((1, 2)), squares.mean((0, 2))]).max()
    return float(worst.sqrt()) / max(size, _LEAST_MATRIX_SIZE)
