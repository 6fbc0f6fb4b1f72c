"""The one function that trains."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch

from fedasr.errors import UnusableUtterance
from fedasr.models.family import Example
from fedasr.training.hardware import Hardware
from fedasr.training.recipe import Recipe

_ADAM_EPSILON = 1e-8


def train(
    network: Any, examples: Iterable[Example], recipe: Recipe, hardware: Hardware, seed: int
) -> float:
    """Fine-tune in place, one example a step, and return the loss before the first step."""
    network.train(recipe.mode == "train")
    network.zero_grad()
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    with seeded(seed, hardware):
        if recipe.steps == 0:
            with torch.no_grad():
                return _loss(network, next(iter(examples)), hardware).item()
        single_adam_step = recipe.optimizer == "adamw" and recipe.steps == 1
        optimizer = (_FirstAdamStep if single_adam_step else _optimizer)(parameters, recipe)
        losses = []
        for example in islice(examples, recipe.steps):
            loss = _loss(network, example, hardware)
            # Layer drop can skip every layer that is trained.
            if loss.requires_grad:
                loss.backward()
            optimizer.step()
            network.zero_grad()
            losses.append(loss.item())
        return losses[0]


def _loss(network: Any, example: Example, hardware: Hardware) -> torch.Tensor:
    with hardware.autocast():
        loss = network(**{k: v.to(hardware.device) for k, v in example.items()}).loss
    if not loss.isfinite():
        raise UnusableUtterance("the loss is not finite")
    return loss


def _optimizer(parameters: list[torch.Tensor], recipe: Recipe) -> torch.optim.Optimizer:
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(parameters, recipe.lr)
    return torch.optim.AdamW(parameters, recipe.lr, eps=_ADAM_EPSILON, weight_decay=0, fused=True)


class _FirstAdamStep:
    """After bias correction Adam's first moments are g and g^2, so no state has to be built."""

    def __init__(self, parameters: list[torch.Tensor], recipe: Recipe) -> None:
        self._parameters = parameters
        self._lr = recipe.lr

    @torch.no_grad()
    def step(self) -> None:
        for parameter in self._parameters:
            if (gradient := parameter.grad) is not None:
                parameter.addcdiv_(gradient, gradient.abs().add_(_ADAM_EPSILON), value=-self._lr)


@contextmanager
def seeded(seed: int, hardware: Hardware) -> Iterator[None]:
    """Dropout draws from torch and SpecAugment from NumPy. Both are put back afterwards."""
    numpy_state = np.random.get_state()
    with torch.random.fork_rng(devices=None if hardware.device == "cuda" else []):
        torch.manual_seed(seed)
        np.random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)
