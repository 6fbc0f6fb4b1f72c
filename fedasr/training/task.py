"""What the server asks of a client, and what it gets back."""

from dataclasses import dataclass

from fedasr.errors import OUT_OF_MEMORY, UnusableUtterance, first_line, is_out_of_memory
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
    defense: str = ""
    training: str = ""
    """Tasks that differ only in what is done to the finished update share this id."""


@dataclass(frozen=True)
class Reply:
    weights: Weights
    """The trainable ones."""
    examples: int
    loss: float


def failure_reason(error: Exception) -> str:
    """Why a client has no reply, in words for the list of what was skipped."""
    if isinstance(error, UnusableUtterance):
        return str(error)
    if is_out_of_memory(error):
        return OUT_OF_MEMORY
    return f"{type(error).__name__}: {first_line(error)}"
