"""The one interface through which an audit runs any attack, its own or a user's."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from attacks.attack import Attack, TensorUpdate
from attacks.classifier import Classifier, SklearnClassifier
from attacks.ridge import BalancedRidge
from attacks.servers.server import Server
from fedasr.models.layout import Layout
from fedasr.storage.features import Features, load_features

Tensors = Callable[[str], TensorUpdate]
"""A whole update, which gives each tensor by its name."""


class Featurizer:
    """A featurizer is the part of an attack that turns an update into features.

    It reads a tensor at a time, or the whole update, and says how to use what it kept.
    """

    is_built_in = True
    """Only then is it known to bear several threads, and to give the same features again."""
    is_streamed = False
    """Whether loading holds a short row for each update, and never all of their features."""

    @property
    def name(self) -> str:
        return type(self).__name__

    def of_server(self, server: Server) -> "Featurizer":
        """The same attack in the hands of this server, which may have altered W_g for it."""
        return self

    def featurize(self, tensor: TensorUpdate) -> torch.Tensor | None:
        """This tensor's features, equally many for every update, or `None` to pass it over."""
        return None

    def featurize_whole(self, tensors: Tensors, layout: Layout) -> torch.Tensor | None:
        """Features that take several tensors at once."""
        return None

    def classifier(self) -> Classifier:
        return BalancedRidge()

    def load(self, paths: Sequence[Path], fill: bool = False) -> Features:
        """A row for each file, as the classifier takes it."""
        return load_features(paths, fill)

    def comparable(self, features: Features) -> Features:
        """The same for features that are in memory."""
        return features

    def interpret(self, rows: np.ndarray) -> Any:
        """For an attack that needs no shadows: what it has read off each update."""
        return rows


class UsersAttack(Featurizer):
    """This featurizer runs a user's own `Attack`."""

    is_built_in = False

    def __init__(self, attack: Attack) -> None:
        self.attack = attack

    @property
    def name(self) -> str:
        return type(self.attack).__name__

    def featurize(self, tensor: TensorUpdate) -> torch.Tensor | None:
        return self.attack.featurize(tensor)

    def classifier(self) -> Classifier:
        if (chosen := self.attack.classifier()) is None:
            return super().classifier()
        return chosen if isinstance(chosen, Classifier) else SklearnClassifier(chosen)
