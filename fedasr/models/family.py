"""What a model family has to provide."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch

Example = dict[str, torch.Tensor]
"""One utterance as a network takes it: keyword arguments for a batch of one, with labels."""


class Family(ABC):
    """The text, input and loss conventions of one kind of checkpoint."""

    auto_class: ClassVar[str]
    """The name of the transformers class that builds the network."""
    config_overrides: ClassVar[dict[str, Any]] = {}

    def __init__(self, config: Any, processor: Any, language: str) -> None:
        self.config = config
        self.processor = processor
        self.language = language

    @property
    def sample_rate(self) -> int:
        return self.processor.feature_extractor.sampling_rate

    @staticmethod
    @abstractmethod
    def accepts(config: Any) -> bool:
        """Whether a checkpoint with this config belongs to the family."""

    @staticmethod
    @abstractmethod
    def front_end(names: Sequence[str]) -> list[str]:
        """The weights whose input is closest to the audio while having many channels."""

    @abstractmethod
    def labels(self, text: str, seconds: float) -> list[int]:
        """The normalized transcript as token ids. Raises `UnusableUtterance`."""

    @abstractmethod
    def features(self, samples: np.ndarray) -> dict[str, torch.Tensor]:
        """The network's input for mono samples at `sample_rate`."""

    @abstractmethod
    def transcribe(self, network: Any, batch: Sequence[tuple[Example, float]]) -> list[str]:
        """Greedy decoding, of features with their length in seconds."""

    @abstractmethod
    def prepare(self, network: Any) -> None:
        """Make a freshly loaded network ready for training."""

    def cuts(self, seconds: float) -> bool:
        """Whether the network hears only the start of a recording this long."""
        return False

    def example(self, samples: np.ndarray, text: str) -> Example:
        labels = self.labels(text, len(samples) / self.sample_rate)
        return {**self.features(samples), "labels": torch.tensor([labels])}
