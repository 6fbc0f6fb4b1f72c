"""What the server asks of a client, and what it gets back."""

from dataclasses import dataclass

import torch

from fedasr.errors import UnusableUtterance, first_line
from fedasr.models.weights import Weights
from fedasr.training.recipe import Recipe


@dataclass(frozen=True)
class Task:
    """Whose turn it is, in opaque names only: the adversary can read every field."""

    id: str
    members: tuple[tuple[str, ...], ...]
    """The handles of each speaker's utterances. Several speakers form a cohort."""
    recipe: Recipe
    round: int


@dataclass(frozen=True)
class Reply:
    weights: Weights
    examples: int
    loss: float


def failure_reason(error: Exception) -> str:
    """Why a client has no reply, in words for the list of what was skipped."""
    if isinstance(error, UnusableUtterance):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return "out of memory: use fewer workers, shorter recordings or a smaller model"
    return f"{type(error).__name__}: {first_line(error)}"
