"""Defenses as a Flower client mod, for a user's own app."""

import logging
import secrets
import warnings
from collections.abc import Callable

import numpy as np
import torch
from flwr.app import Context, Error, Message, MessageType
from flwr.common.constant import ErrorCode
from flwr.common.secure_aggregation.secaggplus_constants import (
    RECORD_KEY_CONFIGS,
    RECORD_KEY_STATE,
    Key,
)
from randomgen import ChaCha

from fedasr.defenses.channel import Channel
from fedasr.defenses.compression import TopK
from fedasr.defenses.defense import Defense
from fedasr.defenses.privacy import Clip, DistributedDp
from fedasr.defenses.specs import parse_channel
from fedasr.errors import AuditError, InputError, UnusableUtterance
from fedasr.flower.budget import spend
from fedasr.flower.messages import as_record, model_key, weights_in
from fedasr.flower.secagg import check_round
from fedasr.models.layout import Layout
from fedasr.models.sends import Sends, contradiction, parse_sends
from fedasr.models.weights import Weights
from fedasr.plugins.objects import named

Next = Callable[[Message, Context], Message]
_WEIGHT_KEYS = {"num-examples", "num_examples"}
_LIST_IT_LAST = "List it last, as in mods=[secaggplus_mod, defense_mod(...)]"
# Flower shows this logger in a node's log.
_log = logging.getLogger("flwr").getChild("fedasr")


def defense_mod(
    spec: str | Defense | type[Defense], *, sends: Sends = "weights"
) -> Callable[[Message, Context, Next], Message]:
    """A mod for `ClientApp(mods=[...])` that defends each update before it is sent. List it last.

    An update that it cannot see or defend is replaced by an error. So is one past the `updates`
    that `local-dp` was given; a SuperNode keeps that count on its disk. Metrics pass as they are,
    but under `distributed-dp` the number of examples is set to 1: its shares of the noise add up
    only if all clients weigh the same.

    Args:
        spec: Defenses of the update, such as `"clip:norm=1+topk"`, or your own.
        sends: Whether the client's replies hold `"weights"` or `"differences"`.
    """
    with named(spec) as names:
        channel, sends = parse_channel("+".join(names)), parse_sends(sends)
    if channel.cohort > 1:
        raise InputError("secure-agg is no mod of ours. Use Flower's secaggplus_mod for it.")
    if inside := channel.on("audio", "model").spec:
        raise InputError(f"A mod sees only the finished update. {inside} belongs in your training.")
    for claim in channel.void_claims:
        warnings.warn(claim, stacklevel=2)

    def mod(message: Message, context: Context, call_next: Next) -> Message:
        if message.metadata.message_type.partition(".")[0] != MessageType.TRAIN:
            return call_next(message, context)
        # `secaggplus_mod` takes the stage out of this record before it calls on.
        protocol = message.content.config_records.get(RECORD_KEY_CONFIGS)
        if protocol is not None and Key.STAGE in protocol:
            return _withheld(message, f"SecAgg+ would hide it from this mod. {_LIST_IT_LAST}")
        # Taken first: the client may take the arrays out of the message.
        before = weights_in(message) or {}
        if (reply := call_next(message, context)).has_error():
            return reply
        try:
            _defend(reply, before, channel, sends, context, is_summed=protocol is not None)
        except UnusableUtterance as error:
            refusal = _withheld(message, str(error))
            if protocol is None:
                return refusal
            # `secaggplus_mod` cannot pass an error on, and would fail with one of its own.
            raise AuditError(refusal.error.reason) from None
        return reply

    return mod


def secret_generator() -> np.random.Generator:
    """ChaCha20 with a fresh key. NumPy's own generators can be predicted from their output."""
    return np.random.Generator(ChaCha(key=secrets.randbits(256), rounds=20))


def _withheld(message: Message, why: str) -> Message:
    reason = f"fedasr withheld the update: {why}"
    _log.warning("%s", reason)
    return Message(Error(ErrorCode.MOD_FAILED_PRECONDITION, reason), reply_to=message)


def _defend(
    reply: Message,
    before: Weights,
    channel: Channel,
    sends: Sends,
    context: Context,
    is_summed: bool,
) -> None:
    """In place."""
    records = reply.content.array_records
    if (key := model_key(reply)) is None or not any(a.data for a in records[key].values()):
        raise UnusableUtterance(f"this mod sees no arrays in the reply. {_LIST_IT_LAST}")
    if len(records) > 1:
        raise UnusableUtterance("the reply holds several array records")
    defended = _defended(channel, before, weights_in(reply) or {}, sends)
    for defense in (stage.defense for stage in channel.stages):
        if isinstance(defense, DistributedDp):
            if is_summed:
                largest = max(float(t.abs().max()) for t in defended.values() if t.numel())
                check_round(defense, context.state.config_records[RECORD_KEY_STATE], largest)
            for metrics in reply.content.metric_records.values():
                metrics.update(dict.fromkeys(_WEIGHT_KEYS & set(metrics), 1))
    if channel.privacy:
        spend(channel.privacy, context)
    reply.content[key] = as_record(defended)


def _defended(channel: Channel, before: Weights, after: Weights, sends: Sends) -> Weights:
    after = dict(after)
    if odd := [n for n, t in after.items() if n not in before or before[n].shape != t.shape]:
        raise UnusableUtterance(f"the server sent no array like {odd[0]!r} to compare it with")
    start = {name: before[name].to(tensor.dtype) for name, tensor in after.items()}
    twins = _twins(start, after)
    # These two only shorten a step. Any other defense could turn a variance negative.
    is_gentle = all(isinstance(stage.defense, Clip | TopK) for stage in channel.stages)
    kept_back = {*twins, *(() if is_gentle else _running_statistics(after))}
    # Those statistics, counters and other integer buffers go back as they came.
    names = [name for name, t in after.items() if t.is_floating_point() and name not in kept_back]
    if not names:
        raise UnusableUtterance("the reply holds no weights")
    _check_sends(sends, start, {name: after[name] for name in names})
    if sends == "differences":
        start = {name: torch.zeros_like(tensor) for name, tensor in start.items()}
    update = {name: after[name].float() - start[name].float() for name in names}
    update = channel.alter_update(update, secret_generator())
    sent = start | {name: (start[name] + update[name]).to(start[name].dtype) for name in names}
    return sent | {twin: sent[name] for twin, name in twins.items()}


def _check_sends(sends: Sends, start: Weights, reply: Weights) -> None:
    """Weights that are merely far from W_g get defended. A difference is also much smaller."""
    lengths = [sum(float(w[name].float().norm()) for name in reply) for w in (reply, start)]
    is_small = lengths[0] < lengths[1] / 2
    if is_small == (sends == "weights") and (cause := contradiction(sends, start, reply)):
        raise UnusableUtterance(cause)


def _twins(before: Weights, after: Weights) -> dict[str, str]:
    """A `state_dict()` has a tied matrix twice. It is defended once, and stays tied."""
    twins: dict[str, str] = {}
    first_with: dict[tuple[torch.Size, float], str] = {}
    for name, tensor in before.items():
        if tensor.ndim == 2 and tensor.any():
            first = first_with.setdefault((tensor.shape, float(tensor.sum())), name)
            if first != name and all(torch.equal(w[first], w[name]) for w in (before, after)):
                twins[name] = first
    return twins


def _running_statistics(arrays: Weights) -> set[str]:
    """BatchNorm's. In a list without names, they are the two vectors before each counter."""
    names = list(arrays)
    found = set(filter(Layout.is_statistic, names))
    for mean, variance, counter in zip(names, names[1:], names[2:], strict=False):
        is_counter = arrays[counter].ndim == 0 and not arrays[counter].is_floating_point()
        are_vectors = arrays[mean].ndim == 1 and arrays[mean].shape == arrays[variance].shape
        if counter.isdigit() and is_counter and are_vectors:
            found |= {mean, variance}
    return found
