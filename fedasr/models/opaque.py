"""A network that only its owner's code can train."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from fedasr.errors import InputError
from fedasr.models.layout import Layout
from fedasr.models.model import Example, Model

NOT_GIVEN = "not given"
"""Stands for the model's name in results."""


class OpaqueModel(Model):
    """This model stands in for a network that only `--trainer` has.

    It takes any transcript for that trainer's shadows, and knows no tensor.
    """

    name = NOT_GIVEN

    def build(self) -> torch.nn.Module:
        raise InputError("only --trainer has its network")

    def encode(self, text: str) -> list[int]:
        return list(map(ord, text))

    def decode(self, labels: Sequence[int]) -> str:
        return "".join(map(chr, labels))

    def loss(self, network: Any, example: Example) -> torch.Tensor:
        raise InputError("only --trainer has its loss")

    @cached_property
    def layout(self) -> Layout:
        return Layout()

    @cached_property
    def settings_digest(self) -> str:
        return NOT_GIVEN
