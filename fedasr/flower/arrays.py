"""Which of the arrays that a server sent make up an update. No client's reply decides that."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import torch

from fedasr.defenses.defense import Update
from fedasr.errors import InputError, Refusal
from fedasr.models.layout import Layout
from fedasr.models.weights import Sends, Weights, contradiction

# Flower shows this logger in a node's log.
log = logging.getLogger("flwr").getChild("fedasr")
_COUNTER = "num_batches_tracked"
_ASK = "Give the mod network=, or send only the trained weights"


@dataclass(frozen=True)
class Blueprint:
    """A blueprint is what a network says of its tensors, before it has seen any speech."""

    parameters: Mapping[str, int | None]
    """By name in the `state_dict()`: a trained tensor's identity, which tied names share."""
    lists: tuple[list[str], ...]
    """The names that a plain list of arrays may stand for."""

    @classmethod
    def of(cls, network: torch.nn.Module | None) -> Self | None:
        if network is None:
            return None
        if not isinstance(network, torch.nn.Module):
            raise InputError(f"network is a torch module, and not a {type(network).__name__}.")
        state, own = network.state_dict(keep_vars=True), dict(network.named_parameters())
        parameters = {name: id(t) if t.requires_grad else None for name, t in state.items()}
        trained = [name for name in own if own[name].requires_grad]
        return cls(parameters, (list(state), list(own), trained))

    def identities(self, sent: list[str]) -> list[int | None]:
        if _is_list(sent):
            sent = next((names for names in self.lists if len(names) == len(sent)), sent)
        if unknown := [name for name in sent if name not in self.parameters]:
            raise Refusal(f"the device's network has no tensor {unknown[0]!r}")
        return [self.parameters[name] for name in sent]


@dataclass(frozen=True)
class GlobalArrays:
    weights: Weights
    names: list[str]
    """The arrays that make up the update. All others but the ties go back as they came."""
    ties: dict[str, str] = field(default_factory=dict)
    """For each second name of a tensor, its first. It is defended once, and stays tied."""
    knows_ties: bool = False

    @classmethod
    def of(cls, weights: Weights, blueprint: Blueprint | None) -> Self:
        """Without a blueprint, only types and names count, and what they leave open is refused."""
        floats = [name for name, t in weights.items() if t.is_floating_point() and t.numel()]
        if blueprint:
            identity = dict(zip(weights, blueprint.identities(list(weights)), strict=True))
            first = {identity[name]: name for name in reversed(floats)}
            trained = {name: first[identity[name]] for name in floats if identity[name]}
        else:
            kept = (n for n in floats if not (Layout.is_statistic(n) or n.endswith(_COUNTER)))
            trained = {name: name for name in kept}
            _check_unambiguous(weights, list(trained))
        if not trained:
            raise Refusal("the server sent no weights to train")
        ties = {name: first for name, first in trained.items() if name != first}
        return cls(weights, [name for name in trained if name not in ties], ties, bool(blueprint))

    def zeros(self) -> Update:
        """Their type and place do not follow torch's defaults, which a client may have changed."""
        return {n: torch.zeros_like(self.weights[n], dtype=torch.float32) for n in self.names}

    def update(self, reply: Weights, sends: Sends) -> Update:
        """Returns W_s - W_g. An array that the server did not send is ignored."""
        after = {name: reply[name] for name in self.names if name in reply}
        if not after:
            raise Refusal(f"the client returned no array named as the server's {self.names[0]!r}")
        if odd := [name for name in after if after[name].shape != self.weights[name].shape]:
            raise Refusal(f"the client returned {odd[0]!r} in another shape than it was sent")
        if missing := [name for name in self.names if name not in after]:
            log.warning("fedasr: the client left out %r, which counts as unchanged.", missing[0])
        if whole := [name for name in after if not after[name].is_floating_point()]:
            log.warning("fedasr: %r came as floats, and is defended as such. %s.", whole[0], _ASK)
        start = {name: self.weights[name].to(tensor.dtype) for name, tensor in after.items()}
        if sends == "weights" and not self.knows_ties:
            start = _as_loaded(start, after)
        _check_sends(sends, start, after)
        if sends == "weights":
            after = {name: tensor.float() - start[name].float() for name, tensor in after.items()}
        return self.zeros() | {name: tensor.float() for name, tensor in after.items()}

    def arrays(self, update: Update, sends: Sends, types: dict[str, torch.dtype]) -> Weights:
        """Returns what a client would have returned that made this update."""
        sent = {
            n: t if sends == "weights" else torch.zeros_like(t) for n, t in self.weights.items()
        }
        sent |= {n: (sent[n].double() + update[n]).to(types[n]).contiguous() for n in self.names}
        return sent | {name: sent[first] for name, first in self.ties.items()}


def _is_list(names: list[str]) -> bool:
    return all(map(str.isdigit, names))


def _check_unambiguous(weights: Weights, floats: list[str]) -> None:
    """Noise would ruin a buffer, and Flower's strategies turn integer buffers into float64."""
    is_mixed = any(weights[name].dtype != torch.float64 for name in floats)
    if _is_list(list(weights)) and not all(t.is_floating_point() for t in weights.values()):
        raise Refusal(f"a list without names does not say which arrays are buffers. {_ASK}")
    for name in floats:
        tensor = weights[name]
        if tensor.dtype != torch.float64 or not torch.allclose(tensor, tensor.round(), 1e-12, 0):
            continue
        # Where all weights are float64, many start as zeros, ones or a round number.
        if is_mixed or tensor.max() > tensor.min().clamp(min=1):
            raise Refusal(f"{name!r} may be weights, or a buffer of integers. {_ASK}")


def _as_loaded(start: Weights, after: Weights) -> Update:
    """Noise parts the two copies of a tied matrix, and a network then loads only one of them.

    Such copies come back identical. Both have moved from the nearer of the two that were sent.
    """
    loaded, seen = dict(start), dict[tuple[torch.Size, float], list[str]]()
    for name, tensor in after.items():
        seen.setdefault((tensor.shape, float(tensor.sum())), []).append(name)
    for first, *others in seen.values():
        if same := [name for name in others if torch.equal(after[name], after[first])]:
            moved = {n: float(start[n].double().dist(after[n].double())) for n in (first, *same)}
            loaded |= dict.fromkeys(moved, start[min(moved, key=moved.__getitem__)])
    return loaded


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
