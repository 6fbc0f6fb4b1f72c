"""What an attack is, the interface through which any is run, and one pass that serves them all."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch

from attacks.classifier import Classifier, SklearnClassifier
from attacks.ridge import BalancedRidge
from attacks.servers.server import Server
from fedasr.errors import AuditError
from fedasr.hardware.machine import map_tensors
from fedasr.models.layout import Layout
from fedasr.models.weights import Weights
from fedasr.storage.store import Features, UpdateFeatures, load_features


@dataclass(frozen=True)
class TensorUpdate:
    """A tensor update holds one tensor of a device's reply, as an attack is shown it.

    Do not change its values, which the other attacks share. They are on the GPU where an audit
    has one, so call `.cpu()` before handing them to NumPy.
    """

    name: str
    before: torch.Tensor
    after: torch.Tensor
    front_end: bool
    """This says whether the tensor is one of the weights nearest the audio."""
    layout: Layout = field(default_factory=Layout, repr=False)
    """The layout describes the whole model. `layout.layer_of(name)` names a tensor's layer."""

    @cached_property
    def delta(self) -> torch.Tensor:
        return self.after - self.before


@runtime_checkable
class Attack(Protocol):
    """An attack is any object with these two methods.

    This one reads how far each tensor moved:

        class Lengths:
            def featurize(self, tensor):
                return tensor.delta.norm()[None]

            def classifier(self):
                return None
    """

    def featurize(self, tensor: TensorUpdate) -> torch.Tensor | None:
        """Returns this tensor's features, equally many for every update, or `None` to skip it."""

    def classifier(self) -> Any:
        """Returns a new scikit-learn classifier, or `None` for the built-in attacks' ridge."""


Tensors = Callable[[str], TensorUpdate]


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
        return None

    def featurize_whole(self, tensors: Tensors, layout: Layout) -> torch.Tensor | None:
        return None

    def classifier(self) -> Classifier:
        return BalancedRidge()

    def load(self, paths: Sequence[Path], fill: bool = False) -> Features:
        return load_features(paths, fill)

    def comparable(self, features: Features) -> Features:
        """The same for features that are in memory."""
        return features

    def interpret(self, rows: np.ndarray) -> Any:
        """For an attack that needs no shadows: what it has read off each update."""
        return rows


class UsersAttack(Featurizer):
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


class BadUpdate(ValueError):
    """A reply that no honest training produces."""


@torch.no_grad()
def extract_features(
    featurizers: Mapping[str, Featurizer],
    layout: Layout,
    before: Weights,
    after: Weights,
    trained: Collection[str] = (),
) -> UpdateFeatures:
    """Read W_s against W_g. A tensor that the client did not send counts as unchanged.

    One that is known to be `trained` and did not change was lost to rounding, and not frozen.
    """
    names = [name for name in layout.shapes if name in before]

    @torch.no_grad()
    def read(name: str, _: object = None) -> tuple[torch.Tensor, dict[str, torch.Tensor | None]]:
        tensor = tensor_update(name, layout, before, after)
        # A GPU is not waited for at each tensor. Its replies are checked through their features.
        if not tensor.delta.is_cuda and not math.isfinite(tensor.delta.sum()):
            raise BadUpdate(f"{name} is not finite")
        values = {id_: _featurize(featurizer, tensor) for id_, featurizer in featurizers.items()}
        return _count_changed(tensor.delta), values

    # Neither a user's attack nor an open file is known to bear several threads.
    in_memory = isinstance(before, dict) and isinstance(after, dict)
    if in_memory and all(each.is_built_in for each in featurizers.values()):
        found = map_tensors(read, {name: before[name] for name in names})
    else:
        found = {name: read(name) for name in names}
    parts = {
        id_: {n: v.flatten() for n, (_, values) in found.items() if (v := values[id_]) is not None}
        for id_ in featurizers
    }
    for id_, featurizer in featurizers.items():
        tensors = cache(partial(tensor_update, layout=layout, before=before, after=after))
        if (values := featurizer.featurize_whole(tensors, layout)) is not None:
            # Stored features have this name, whichever tensors they are of.
            parts[id_]["decoder"] = values.flatten()
    counts = torch.stack([changed for changed, _ in found.values()]).cpu().numpy()
    sizes = np.array([math.prod(layout.shapes[name]) for name in names])
    in_play = (counts > 0) | np.array([name in trained for name in names])
    moved = float(counts.sum() / max(sizes[in_play].sum(), 1))
    return UpdateFeatures({id_: _join(tensors) for id_, tensors in parts.items()}, moved)


def tensor_update(name: str, layout: Layout, before: Weights, after: Weights) -> TensorUpdate:
    old = before[name]
    new = after.get(name, old)
    if new.shape != old.shape:
        raise BadUpdate(f"{name} has shape {tuple(new.shape)}, not {tuple(old.shape)}")
    # A client in half precision rounded W_g before it trained. That is not part of its update.
    rounded = old.to(new.dtype).float()
    return TensorUpdate(name, rounded, new.to(old.device).float(), name in layout.front_end, layout)


def _count_changed(delta: torch.Tensor) -> torch.Tensor:
    """On a CPU, NumPy counts in half the time."""
    if delta.is_cuda:
        return delta.count_nonzero()
    return torch.tensor(np.count_nonzero(delta.numpy() != 0))


def _featurize(featurizer: Featurizer, tensor: TensorUpdate) -> torch.Tensor | None:
    try:
        values = featurizer.featurize(tensor)
        return None if values is None else torch.as_tensor(values)
    except Exception as error:
        raise AuditError(
            f"The attack {featurizer.name} failed on {tensor.name}: {error!r}"
        ) from error


def _join(tensors: Mapping[str, torch.Tensor]) -> Features:
    values = torch.cat(list(tensors.values())).cpu().numpy() if tensors else np.zeros(0)
    if not np.isfinite(values).all():
        raise BadUpdate("its features are not finite")
    return Features(values[None], {name: len(tensor) for name, tensor in tensors.items()})
