"""What the server asks of a client, and what it gets back."""

from dataclasses import dataclass
from typing import Literal

from fedasr import errors
from fedasr.defenses.specs import Defenses
from fedasr.models.weights import Weights
from fedasr.plugins import Choice
from fedasr.training.local_training import LocalTraining


@dataclass(frozen=True)
class Task:
    """A task asks a device for one training. The adversary can read every field of it."""

    utterances: tuple[str, ...]
    """These are opaque handles, and not paths."""
    model: Choice
    local_training: LocalTraining
    round: int
    defenses: dict[str, Defenses]
    """For each reply that is due, its key and its defenses. These differ only after training."""
    draw: int = 0
    """Another number gives other noise."""


@dataclass(frozen=True)
class Reply:
    key: str
    weights: Weights
    """Only the trainable tensors are sent."""
    examples: int
    loss: float | None


@dataclass(frozen=True)
class Failure:
    """A failure says why a device gave no usable reply. Logic reads its code, never its text."""

    code: Literal["guard", "not-finite", "unusable", "out-of-memory", "crash", "protocol"]
    text: str

    def __str__(self) -> str:
        return self.text

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        match error:
            case errors.GuardRefusal():
                return cls("guard", str(error))
            case errors.Refusal():
                return cls("protocol", str(error))
            case errors.NotFinite():
                return cls("not-finite", str(error))
            case errors.UnusableUtterance():
                return cls("unusable", str(error))
        if errors.is_out_of_memory(error):
            return cls("out-of-memory", errors.OUT_OF_MEMORY)
        return cls("crash", f"{type(error).__name__}: {errors.first_line(error)}")
