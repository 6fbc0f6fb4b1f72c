"""Small records of options. A config makes them once, and the code below it takes only these."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Speech:
    """Speech says which utterances take part, and how many go into one update."""

    corpus: str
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
