"""The one function that trains."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch

from fedasr.errors import NotFinite
from fedasr.hardware.machine import Hardware, values_at_once
from fedasr.models.huggingface import HuggingFaceModel
from fedasr.models.model import Example, Model
from fedasr.training.local_training import LocalTraining

_ADAM_EPSILON = 1e-8


def train(
    model: Model,
    network: Any,
    examples: Iterable[Example],
    training: LocalTraining,
    hardware: Hardware,
    seed: int,
) -> float:
    """Fine-tune in place, one batch a step, and return the loss before the first step."""
    network.train(training.mode == "train")
    network.zero_grad()
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    with seeded(seed, hardware), hardware.kernels(network):
        if training.steps == 0:
            with torch.no_grad():
                return _loss(model, network, next(iter(examples)), hardware).item()
        # A network of unknown make may read a weight again after its gradient has appeared.
        if training.steps == training.batch_size == 1 and isinstance(model, HuggingFaceModel):
            with _stepping_in_backward(parameters, training):
                return _backward(_loss(model, network, next(iter(examples)), hardware))
        optimizer, losses, remaining = _optimizer(parameters, training), [], iter(examples)
        start = [parameter.detach().clone() for parameter in parameters if training.proximal]
        for _ in range(training.steps):
            # One example at a time, so that a batch needs neither padding nor more memory.
            batch = islice(remaining, training.batch_size)
            shares = (_loss(model, network, each, hardware) / training.batch_size for each in batch)
            losses.append(sum(map(_backward, shares)))
            for parameter, anchor in zip(parameters, start, strict=False):
                pull = training.proximal * (parameter.detach() - anchor)
                parameter.grad = pull if parameter.grad is None else parameter.grad.add_(pull)
            optimizer.step()
            network.zero_grad()
        return losses[0]


def _backward(loss: torch.Tensor) -> float:
    # Layer drop can skip every layer that is trained.
    if loss.requires_grad:
        loss.backward()
    return loss.item()


def _loss(model: Model, network: Any, example: Example, hardware: Hardware) -> torch.Tensor:
    with hardware.autocast():
        loss = model.loss(network, {k: v.to(hardware.device) for k, v in example.items()})
    if not loss.isfinite():
        raise NotFinite("the loss")
    return loss


def _optimizer(parameters: list[torch.Tensor], training: LocalTraining) -> torch.optim.Optimizer:
    if training.optimizer == "sgd":
        return torch.optim.SGD(parameters, training.lr)
    return torch.optim.AdamW(parameters, training.lr, eps=_ADAM_EPSILON, weight_decay=0, fused=True)


@contextmanager
def _stepping_in_backward(
    parameters: list[torch.Tensor], training: LocalTraining
) -> Iterator[None]:
    """A single step needs no optimizer state, so gradients are applied and freed as they appear."""
    due: list[torch.Tensor] = []
    values = 0

    @torch.no_grad()
    def step() -> None:
        gradients: list[Any] = [parameter.grad for parameter in due]
        if training.optimizer == "sgd":
            torch._foreach_add_(due, gradients, alpha=-training.lr)
        else:
            # After bias correction, Adam's first moments are g and g^2.
            sizes = torch._foreach_abs(gradients)
            torch._foreach_add_(sizes, _ADAM_EPSILON)
            torch._foreach_addcdiv_(due, gradients, sizes, -training.lr)
        while due:
            due.pop().grad = None

    def gather(parameter: torch.Tensor) -> None:
        nonlocal values
        due.append(parameter)
        values += parameter.numel()
        if values >= values_at_once(parameter):
            step()
            values = 0

    with ExitStack() as hooks:
        for parameter in parameters:
            hooks.callback(parameter.register_post_accumulate_grad_hook(gather).remove)
        yield
    if due:
        step()


@contextmanager
def seeded(seed: int, hardware: Hardware) -> Iterator[None]:
    """Dropout draws from torch and SpecAugment from NumPy. Both are put back afterwards."""
    numpy_state = np.random.get_state()
    # Asking for every GPU's state would start CUDA on each of them.
    gpus = [torch.cuda.current_device()] if hardware.device == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        # `torch.manual_seed` would seed every accelerator, which takes milliseconds.
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        np.random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)
