"""W_g as a device received it, and the way from a client's reply to an update and back."""

from dataclasses import dataclass
from typing import Self

import torch

from fedasr.defenses.defense import Update
from fedasr.errors import Refusal
from fedasr.models.layout import Layout
from fedasr.models.weights import Sends, Weights, contradiction


@dataclass(frozen=True)
class GlobalArrays:
    """This holds W_g as a device received it, and turns a reply into an update and back."""

    weights: Weights
    names: list[str]
    """The arrays that make up the update. All others but the twins go back as they came."""
    twins: dict[str, str]
    """A `state_dict()` has a tied matrix twice. It is defended once, and stays tied."""

    @classmethod
    def of(cls, weights: Weights, twins: dict[str, str], statistics: bool = False) -> Self:
        """Counters are no part of an update, and BatchNorm's `statistics` only if asked for."""
        counters = _counters(weights)
        kept_back = {*twins, *counters, *(() if statistics else _statistics(weights, counters))}
        if not (names := [n for n, t in weights.items() if t.numel() and n not in kept_back]):
            raise Refusal("the server sent no weights")
        return cls(weights, names, twins)

    def zeros(self) -> Update:
        return {name: torch.zeros(self.weights[name].shape) for name in self.names}

    def update(self, reply: Weights, sends: Sends) -> Update:
        """W_s - W_g. An array that the reply lacks has not moved."""
        check_shapes(self.weights, reply)
        after = {name: reply[name] for name in self.names if name in reply}
        start = {name: self.weights[name].to(tensor.dtype) for name, tensor in after.items()}
        _check_sends(sends, start, after)
        update = self.zeros()
        for name, tensor in after.items():
            update[name].add_(tensor.float()).sub_(start[name].float() if sends == "weights" else 0)
        return update

    def arrays(self, update: Update, sends: Sends, types: dict[str, torch.dtype]) -> Weights:
        """What a client would have returned that made this update."""
        sent = {
            n: t if sends == "weights" else torch.zeros_like(t) for n, t in self.weights.items()
        }
        sent |= {n: (sent[n].double() + update[n]).to(types[n]).contiguous() for n in self.names}
        return sent | {twin: sent[name] for twin, name in self.twins.items() if name in update}


def check_shapes(before: Weights, reply: Weights) -> None:
    if odd := [n for n, t in reply.items() if n not in before or before[n].shape != t.shape]:
        raise Refusal(f"the server sent no array like {odd[0]!r} to compare it with")


def twins_in(weights: Weights) -> dict[str, str]:
    """For each matrix that repeats an earlier one, that one's name."""
    twins: dict[str, str] = {}
    first_with: dict[tuple[torch.Size, torch.dtype, float], str] = {}
    for name, tensor in weights.items():
        if tensor.ndim == 2 and tensor.is_floating_point() and tensor.any():
            first = first_with.setdefault((tensor.shape, tensor.dtype, float(tensor.sum())), name)
            if first != name and torch.equal(weights[first], tensor):
                twins[name] = first
    return twins


def _check_sends(sends: Sends, start: Weights, reply: Weights) -> None:
    """Weights that are merely far from W_g get defended, and so does a difference that is large.

    Where W_g started at zero, as adapters do, a true difference can be as large as W_g.
    """
    size = sum(float(start[name].float().norm()) for name in reply)
    if sends == "weights":
        is_suspect = sum(float(t.float().norm()) for t in reply.values()) < size / 2
    else:
        is_suspect = sum(float(t.float().dist(start[n].float())) for n, t in reply.items()) < size
    if is_suspect and (cause := contradiction(sends, start, reply)):
        raise Refusal(cause)


def _counters(arrays: Weights) -> set[str]:
    """Arrays of whole numbers. After a round, Flower's strategies send those as float64."""
    found = {name for name, tensor in arrays.items() if not tensor.is_floating_point()}
    are_weights_narrower = {torch.float16, torch.float32} & {t.dtype for t in arrays.values()}
    for name, tensor in arrays.items():
        if tensor.dtype == torch.float64 and torch.allclose(tensor, tensor.round(), 1e-12, 0):
            # Weights may start as all zeros or all ones, as a round number, or as an identity.
            is_filled = tensor.ndim and (tensor == tensor.flatten()[:1]).all()
            if not is_filled and (are_weights_narrower or (tensor.ndim and tensor.max() > 1)):
                found.add(name)
    return found


def _statistics(arrays: Weights, counters: set[str]) -> set[str]:
    """BatchNorm's. In a list without names, they are the two vectors before each counter."""
    names = list(arrays)
    found = set(filter(Layout.is_statistic, names))
    for mean, variance, counter in zip(names, names[1:], names[2:], strict=False):
        is_counter = arrays[counter].ndim == 0 and counter in counters
        are_vectors = arrays[mean].ndim == 1 and arrays[mean].shape == arrays[variance].shape
        if counter.isdigit() and is_counter and are_vectors:
            found |= {mean, variance}
    return found
