"""What an attack is, the interface through which any is run, and one pass that serves them all."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch

from attacks.classifier import Classifier, SklearnClassifier
from attacks.ridge import BalancedRidge
from attacks.servers.server import Server
from fedasr.errors import AuditError, failing_as
from fedasr.hardware.machine import map_on_cores, pieces, values_at_once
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


class Stack(TensorUpdate):
    """A stack holds tensors of one shape and role along a new first axis, under the first's name.

    One operation then reads them all. A GPU would spend longer on a launch for each than on work.
    """

    @classmethod
    def of(cls, tensors: Sequence[TensorUpdate]) -> "Stack":
        first = tensors[0]
        before, after = first.before[None], first.after[None]
        if len(tensors) > 1:
            before = torch.stack([tensor.before for tensor in tensors])
            after = torch.stack([tensor.after for tensor in tensors])
        return cls(first.name, before, after, first.front_end, first.layout)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.before.shape[1:]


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

    It reads a stack at a time, or the whole update, and says how to use what it kept.
    """

    is_built_in = True
    """Only then is it known to bear several threads, and to give the same features again."""
    is_streamed = False
    """Whether loading holds a short row for each update, and never all of their features."""

    def of_server(self, server: Server) -> "Featurizer":
        """The same attack in the hands of this server, which may have altered W_g for it."""
        return self

    def featurize_stack(self, stack: Stack) -> torch.Tensor | None:
        """Returns a row for each tensor. Of their names, it may ask only what `_stacks` does."""
        return None

    def featurize(self, tensor: TensorUpdate) -> torch.Tensor | None:
        rows = self.featurize_stack(Stack.of([tensor]))
        return None if rows is None else rows[0]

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

    def featurize(self, tensor: TensorUpdate) -> torch.Tensor | None:
        name = type(self.attack).__name__
        with failing_as(f"The attack {name} failed on {tensor.name}", fault=AuditError):
            values = self.attack.featurize(tensor)
            return None if values is None else torch.as_tensor(values).flatten()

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
    tensors = partial(tensor_update, layout=layout, before=before, after=after)
    parts: dict[str, dict[str, torch.Tensor]] = {id_: {} for id_ in featurizers}
    changes: dict[str, torch.Tensor] = {}

    @torch.no_grad()
    def read(alike: list[str]) -> None:
        stack = Stack.of(list(map(tensors, alike)))
        changes.update(zip(alike, _changes(stack.delta), strict=True))
        for id_, featurizer in featurizers.items():
            if (rows := featurizer.featurize_stack(stack)) is not None:
                parts[id_].update(zip(alike, rows, strict=True))

    map_on_cores(read, _stacks(layout, names, before[names[0]]), before, after)
    counts, sums = torch.stack([changes[name] for name in names]).cpu().numpy().T
    if not np.isfinite(sums).all():
        raise BadUpdate(f"{names[np.isfinite(sums).argmin()]} is not finite")
    users = {id_: each for id_, each in featurizers.items() if not each.is_built_in}
    features = users_features(users, layout, before, after) if users else {}
    for id_, featurizer in featurizers.items():
        if id_ in users:
            continue
        in_order = {name: parts[id_][name] for name in names if name in parts[id_]}
        if (values := featurizer.featurize_whole(cache(tensors), layout)) is not None:
            # Stored features have this name, whichever tensors they are of.
            in_order["decoder"] = values.flatten()
        features[id_] = _join(in_order)
    sizes = np.array([math.prod(layout.shapes[name]) for name in names])
    in_play = (counts > 0) | np.array([name in trained for name in names])
    return UpdateFeatures(features, float(counts.sum() / max(sizes[in_play].sum(), 1)))


@torch.no_grad()
def users_features(
    users: Mapping[str, Featurizer], layout: Layout, before: Weights, after: Weights
) -> dict[str, Features]:
    """A user's attack is shown an update that is known to be finite, in the model's order."""
    parts: dict[str, dict[str, torch.Tensor]] = {id_: {} for id_ in users}
    for name in (name for name in layout.shapes if name in before):
        tensor = tensor_update(name, layout, before, after)
        for id_, featurizer in users.items():
            if (values := featurizer.featurize(tensor)) is not None:
                parts[id_][name] = values
    return {id_: _join(own) for id_, own in parts.items()}


def tensor_update(name: str, layout: Layout, before: Weights, after: Weights) -> TensorUpdate:
    old = before[name]
    new = after.get(name, old)
    if new.shape != old.shape:
        raise BadUpdate(f"{name} has shape {tuple(new.shape)}, not {tuple(old.shape)}")
    # A client in half precision rounded W_g before it trained. That is not part of its update.
    rounded = old.to(new.dtype).float()
    return TensorUpdate(name, rounded, new.to(old.device).float(), name in layout.front_end, layout)


def _stacks(layout: Layout, names: Sequence[str], like: torch.Tensor) -> Iterator[list[str]]:
    groups = defaultdict(list)
    for name in names:
        shape = layout.shapes[name]
        reads = name in layout.front_end, layout.is_deep(name, shape), layout.is_output(name)
        groups[shape, reads, layout.is_adapter(name)].append(name)
    for (shape, *_), group in groups.items():
        count = max(values_at_once(like) // max(math.prod(shape), 1), 1)
        yield from (group[start : start + count] for start in range(0, len(group), count))


def _changes(delta: torch.Tensor) -> torch.Tensor:
    """For each tensor, how many values changed, and a sum that is finite only if they all are."""
    found = [torch.stack([p.sign().abs_().sum(1), p.sum(1)], dim=1) for p in pieces(delta)]
    return torch.stack(found).double().sum(0)


def _join(tensors: Mapping[str, torch.Tensor]) -> Features:
    values = torch.cat(list(tensors.values())).cpu().numpy() if tensors else np.zeros(0)
    if not np.isfinite(values).all():
        raise BadUpdate("its features are not finite")
    return Features(values[None], {name: len(tensor) for name, tensor in tensors.items()})
