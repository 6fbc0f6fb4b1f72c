"""All that an audit knows of a network."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fedasr.models.layout import Layout

Example = dict[str, torch.Tensor]
"""One utterance with its transcript, as `Model.loss` takes it."""


class Model(ABC):
    """A speech recognizer. It holds no weights: `load` builds a network with them."""

    def __init__(self, name: str, language: str) -> None:
        self.name, self.language = name, language

    @property
    @abstractmethod
    def sample_rate(self) -> int:
        """Of the samples that it takes."""

    @property
    @abstractmethod
    def layout(self) -> Layout:
        """Which tensor is where."""

    @property
    @abstractmethod
    def settings_digest(self) -> str:
        """What shapes training besides the weights, such as dropout rates and the vocabulary."""

    @abstractmethod
    def load(self, seed: int) -> Any:
        """The network with the global weights, the same for the same seed in any process."""

    @abstractmethod
    def labels(self, text: str, seconds: float) -> list[int]:
        """The normalized transcript as token ids. Raises `UnusableUtterance`."""

    @abstractmethod
    def example(self, samples: np.ndarray, text: str) -> Example:
        """From mono samples at `sample_rate`."""

    @abstractmethod
    def loss(self, network: Any, example: Example) -> torch.Tensor:
        """Of an example that is on the network's device."""

    @abstractmethod
    def transcribe(self, network: Any, recordings: Sequence[np.ndarray]) -> list[str]:
        """Greedy decoding."""

    def text_of(self, choices: Sequence[Sequence[int]]) -> str:
        """From the likeliest token ids at each of a decoder's input positions, the best first."""
        return ""

    def cuts(self, seconds: float) -> bool:
        """Whether the network hears only the start of a recording this long."""
        return False

    def trains_like(self, other: "Model") -> bool:
        """Whether both make the same update from the same weights."""
        return self.settings_digest == other.settings_digest
