"""What both mods do under a guarantee, so that only the noisy update depends on the speech.

Every refusal comes before the client runs. From then on the device always answers, in a form that
W_g and the spec have fixed: a refusal that the speech had caused would tell the server about it.
"""

import logging
import math
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from flwr.app import Context, Error, Message, MessageType, RecordDict
from flwr.common.constant import ErrorCode
from randomgen import ChaCha

from fedasr.defenses.after_training import Clip, LocalDp, TopK
from fedasr.defenses.defense import Update
from fedasr.defenses.specs import Defenses
from fedasr.errors import InputError, NotFinite, Refusal
from fedasr.flower.messages import EXAMPLES, arrays_in, as_record, as_weights, model_key, weights_in
from fedasr.models.layout import Layout
from fedasr.models.weights import Sends, Weights, all_finite, contradiction, parse_sends

Next = Callable[[Message, Context], Message]
Twins = dict[str, str]
Metrics = dict[str, int | float]
_OTHER_MESSAGES = ("evaluate", "query", "get_parameters", "get_properties")
# Flower shows this logger in a node's log.
log = logging.getLogger("flwr").getChild("fedasr")


@dataclass(frozen=True)
class GlobalArrays:
    weights: Weights
    names: list[str]
    """The arrays that make up the update. All others but the twins go back as they came."""
    twins: Twins
    """A `state_dict()` has a tied matrix twice. It is defended once, and stays tied."""

    @classmethod
    def of(cls, weights: Weights, twins: Twins | None = None, statistics: bool = False) -> Self:
        """Counters are no part of an update, and BatchNorm's `statistics` only if asked for."""
        twins = _twins_in(weights) if twins is None else twins
        counters = _counters(weights)
        kept_back = {*twins, *counters, *(() if statistics else _statistics(weights, counters))}
        if not (names := [n for n, t in weights.items() if t.numel() and n not in kept_back]):
            raise Refusal("the server sent no weights")
        return cls(weights, names, twins)

    def zeros(self) -> Update:
        return {name: torch.zeros(self.weights[name].shape) for name in self.names}

    def update(self, reply: Weights, sends: Sends) -> Update:
        """W_s - W_g. An array that the reply lacks has not moved."""
        _check_shapes(self.weights, reply)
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


def _check_shapes(before: Weights, reply: Weights) -> None:
    if odd := [n for n, t in reply.items() if n not in before or before[n].shape != t.shape]:
        raise Refusal(f"the server sent no array like {odd[0]!r} to compare it with")


def _twins_in(weights: Weights) -> Twins:
    """For each matrix that repeats an earlier one, that one's name."""
    twins: Twins = {}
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


@dataclass(frozen=True)
class Protection:
    """A device trains and answers under its own terms. No message or run config changes them."""

    defenses: Defenses
    privacy: LocalDp
    sends: Sends
    allowed: tuple[str, ...]

    @classmethod
    def of(cls, defenses: Defenses, sends: Sends, allow: Collection[str]) -> "Protection":
        if defenses.privacy is None:
            raise InputError(f"{defenses.spec} has no local-dp or distributed-dp. Add one.")
        allowed = (allow,) if isinstance(allow, str) else tuple(allow)
        if any(_category(name) == MessageType.TRAIN for name in allowed):
            raise InputError("A reply to train cannot pass whole. Allow its metrics by name.")
        return cls(defenses, defenses.privacy, parse_sends(sends), allowed)

    def answer_other(self, message: Message, context: Context, call_next: Next) -> Message:
        """A message that is not for training reaches the client only if its type is allowed."""
        kind = message.metadata.message_type
        if _category(kind) in _OTHER_MESSAGES and {kind, _category(kind)} & {*self.allowed}:
            return call_next(message, context)
        why = f"the guarantee does not cover a reply to {kind!r}. The mod's allow= can let it pass"
        return withheld(message, why)

    def admit(self, message: Message, *, ties: bool = True) -> GlobalArrays:
        """Checks the incoming weights. Both mods call this before the client runs."""
        weights = weights_in(message) or {}
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise Refusal("the server sent weights that are not finite")
        return GlobalArrays.of(weights, None if ties else {})

    def train(
        self, received: GlobalArrays, message: Message, context: Context, call_next: Next
    ) -> tuple[Update, Metrics]:
        """The update before its noise, and the allowed metrics. A failure gives an update of 0."""
        metrics, key = self._metrics(RecordDict()), model_key(message)
        try:
            if (reply := call_next(message, context)).has_error():
                raise Refusal(reply.error.reason)
            metrics = self._metrics(reply.content)
            own = reply.content.array_records.get(str(key))
            update = received.update(as_weights(own) if own else arrays_in(reply), self.sends)
            update = self._halves[0].alter_update(update, secret_generator())
            update = {name: update[name].float().contiguous() for name in received.names}
            if not all_finite(update.values()):
                raise NotFinite
            return update, metrics
        except (Exception, SystemExit) as error:
            log.warning("fedasr sends noise alone, as the client gave no usable update: %r", error)
            return received.zeros(), metrics

    def noisy(self, update: Update) -> Update:
        return self._halves[1].alter_update(update, secret_generator())

    @property
    def _halves(self) -> tuple[Defenses, Defenses]:
        """The stages before the one that gives the guarantee, and the rest."""
        stages = self.defenses.stages
        cut = next(at for at, stage in enumerate(stages) if stage.defense is self.privacy)
        return Defenses(stages[:cut]), Defenses(stages[cut:])

    def _metrics(self, content: RecordDict) -> Metrics:
        """Always the same keys, which Flower's strategies insist on."""
        names = [name for name in self.allowed if _category(name) not in _OTHER_MESSAGES]
        metrics: Metrics = dict.fromkeys(names, math.nan) | {EXAMPLES: 1}
        records: list[Any] = [*content.metric_records.values(), *content.config_records.values()]
        for record in records:
            for key, value in record.items():
                name = EXAMPLES if key == "num_examples" else key
                if name in names and isinstance(value, int | float):
                    metrics[name] = value + 0  # A metric cannot be a bool.
        return metrics


def defended(
    defenses: Defenses, sends: Sends, message: Message, context: Context, call_next: Next
) -> Message:
    """Without a guarantee, the client's reply keeps all but the values of its arrays."""
    # Taken first: the client may take the arrays out of the message.
    before = weights_in(message) or {}
    if (reply := call_next(message, context)).has_error():
        return reply
    _check_shapes(before, after := arrays_in(reply))
    start = {name: before[name].to(tensor.dtype) for name, tensor in after.items()}
    twins = {a: b for a, b in _twins_in(start).items() if torch.equal(after[a], after[b])}
    # These two only shorten a step. Any other defense could turn a variance negative.
    is_gentle = all(isinstance(stage.defense, Clip | TopK) for stage in defenses.stages)
    received = GlobalArrays.of(start, twins, statistics=is_gentle)
    update = defenses.alter_update(received.update(after, sends), secret_generator())
    types = {name: tensor.dtype for name, tensor in after.items()}
    reply.content[str(model_key(reply))] = as_record(received.arrays(update, sends, types))
    return reply


def is_for_training(message: Message) -> bool:
    return _category(message.metadata.message_type) == MessageType.TRAIN


def secret_generator() -> np.random.Generator:
    """ChaCha20 with a fresh key. NumPy's own generators can be predicted from their output."""
    return np.random.Generator(ChaCha(key=secrets.randbits(256), rounds=20))


def withheld(message: Message, why: str) -> Message:
    reason = f"fedasr withheld the {'update' if is_for_training(message) else 'reply'}: {why}"
    log.warning("%s", reason)
    return Message(Error(ErrorCode.MOD_FAILED_PRECONDITION, reason), reply_to=message)


def _category(message_type: str) -> str:
    return message_type.partition(".")[0]
