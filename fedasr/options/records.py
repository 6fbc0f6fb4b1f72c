"""Small records of options. A config makes them once, and the code below it takes only these."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Speech:
    """Speech says which utterances take part, and how many go into one update."""

    corpus: str
    attribute: str = ""
    classes: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    where: tuple[str, ...] = ()
    max_per_class: int | None = None
    max_per_speaker: int | None = None
    longest: bool = False
    utterances: int = 1
    seed: int = 0


@dataclass(frozen=True)
class Shadows:
    """Shadows says which speakers the attacks learn from."""

    corpus: str | None = None
    split: Literal["kfold", "holdout", "loso"] = "kfold"
    folds: int = 6
    holdout: float = 0.25
    per_class: int | None = None
    only: tuple[str, ...] = ()
    """These classes have shadows, and no targets."""


@dataclass(frozen=True)
class Compute:
    """Compute says what simulated devices train on. `None` leaves the number to the machine."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    threads: int | None = None
    workers: int | None = None
    gpu_share: float = 1.0


@dataclass(frozen=True)
class ClientSetup:
    """This is all that a simulated client knows before it gets a task."""

    corpora: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    language: str = "en"
    seed: int = 0
    compute: Compute = Compute()
