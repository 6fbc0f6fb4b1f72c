"""How a client trains."""

from dataclasses import dataclass
from typing import Literal

Optimizer = Literal["adamw", "sgd"]
Mode = Literal["train", "eval"]

DEFAULT_LEARNING_RATES: dict[Optimizer, float] = {"adamw": 1e-5, "sgd": 1e-3}


@dataclass(frozen=True)
class LocalTraining:
    optimizer: Optimizer = "adamw"
    lr: float = DEFAULT_LEARNING_RATES["adamw"]
    steps: int = 1
    mode: Mode = "train"
    """`train` has dropout, layer drop and SpecAugment on; `eval` has them off."""
    batch_size: int = 1
    proximal: float = 0.0
    """FedProx's mu: the loss gains mu / 2 times the squared distance from W_g."""
