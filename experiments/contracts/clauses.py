"""Running a contract's clauses, and what they are run on."""

import os
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import nn

from fedasr.hardware.machine import Hardware
from fedasr.models.families import open_model
from fedasr.models.model import Example, Model
from fedasr.plugins.loading import choices
from fedasr.storage.files import absolute_model
from fedasr.training.local_training import LocalTraining
from fedasr.training.loop import train

CPU = Hardware("cpu", "fp32")
TEXT = "a red hall"

AnyModel = str | os.PathLike[str] | Model | type[Model]
_WIDTH, _HOP, _BYTES = 16, 320, 256


def enforce(contract: object, name: str) -> None:
    """Each public method of a contract is a clause: it raises unless what its name says is so."""
    breaches: dict[str, Exception] = {}
    for clause in (key for key in vars(type(contract)) if not key.startswith("_")):
        try:
            getattr(contract, clause)()
        except Exception as error:
            cause = str(error) if type(error) is AssertionError else repr(error)
            breaches[f"- {clause.replace('_', ' ')}: {cause}"] = error
    if breaches:
        lines = "\n".join([f"{name} breaks its contract, which is that", *breaches])
        raise AssertionError(lines) from next(iter(breaches.values()))


def require(holds: object, otherwise: str) -> None:
    """Unlike `assert`, it also runs under `python -O`."""
    if not holds:
        raise AssertionError(otherwise)


def opened(model: AnyModel, language: str = "en") -> Model:
    name = absolute_model(os.fspath(model)) if isinstance(model, str | os.PathLike) else model
    return open_model(choices(name)[0], language)


def step(model: Model, network: Any, example: Example, on: Hardware = CPU, **how: Any) -> float:
    """Trains on one example as a device does, and returns the loss before it."""
    return train(model, network, repeat(example), LocalTraining(**how), on, 0)


def tone(rate: int, pitch: float = 200, seconds: float = 1.0) -> np.ndarray:
    time = np.arange(round(seconds * rate)) / rate
    noise = np.random.default_rng(0).standard_normal(len(time))
    return (0.3 * np.sin(2 * np.pi * pitch * time) + 0.02 * noise).astype(np.float32)


class StandIn(Model):
    """A tiny recognizer, for attacks and defenses that work on any."""

    def build(self) -> nn.Module:
        def block() -> nn.Module:
            inner = (nn.Linear(_WIDTH, 2 * _WIDTH), nn.GELU(), nn.Linear(2 * _WIDTH, _WIDTH))
            return nn.Sequential(nn.LayerNorm(_WIDTH), *inner)

        first, second = nn.Conv1d(1, _WIDTH, _HOP, _HOP // 2), nn.Conv1d(_WIDTH, _WIDTH, 3, 2)
        return nn.ModuleDict(
            {
                "front": nn.Sequential(first, nn.GELU(), second),
                "layers": nn.Sequential(block(), block()),
                "head": nn.Linear(_WIDTH, _BYTES),
            }
        )

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, labels: Sequence[int]) -> str:
        return bytes(labels).decode()

    def loss(self, network: Any, example: Example) -> torch.Tensor:
        frames = network.front(example["samples"]).T
        scores, labels = network.head(network.layers(frames)).log_softmax(-1), example["labels"]
        lengths = torch.tensor([len(scores), labels.shape[1]])
        return nn.functional.ctc_loss(scores, labels[0], lengths[0], lengths[1])
