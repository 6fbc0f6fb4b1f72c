"""What the server asks of a client, and what it gets back."""

from dataclasses import dataclass

from fedasr.defenses.channel import Channel
from fedasr.errors import OUT_OF_MEMORY, UnusableUtterance, first_line, is_out_of_memory
from fedasr.models.weights import Weights
from fedasr.plugins.objects import Choice
from fedasr.training.local_training import LocalTraining


@dataclass(frozen=True)
class Task:
    """A task asks a device for one training.

    It has only opaque names, as the adversary can read every field.
    """

    utterances: tuple[str, ...]
    """Their handles."""
    model: Choice
    local_training: LocalTraining
    round: int
    defenses: dict[str, Channel]
    """For each reply that is due, its key and its channel. These differ only after training."""
    draw: int = 0
    """Another number gives other noise."""


@dataclass(frozen=True)
class Reply:
    """A reply holds the weights that a device sends back, after training and its defenses."""

    key: str
    weights: Weights
    """The trainable ones."""
    examples: int
    loss: float | None


def failure_reason(error: Exception) -> str:
    """Why a client has no reply, in words for the list of what was skipped."""
    if isinstance(error, UnusableUtterance):
        return str(error)
    if is_out_of_memory(error):
        return OUT_OF_MEMORY
    return f"{type(error).__name__}: {first_line(error)}"
