"""Defenses as a Flower client mod, for a user's own app."""

import warnings
from collections.abc import Callable

import numpy as np
import torch
from flwr.app import Context, Error, Message, MessageType, MetricRecord
from flwr.common.constant import ErrorCode

from fedasr.channel import Channel
from fedasr.defenses.privacy import DistributedDp
from fedasr.defenses.specs import parse_channel
from fedasr.errors import InputError, UnusableUtterance, counted
from fedasr.flower.messages import as_record, model_key, weights_in
from fedasr.models.weights import Weights
from fedasr.sends import Sends, contradiction, parse_sends

Next = Callable[[Message, Context], Message]

_STATE = "fedasr-defense"
_WEIGHT_KEYS = {"num-examples", "num_examples"}


def defense_mod(
    spec: str, *, sends: Sends = "weights"
) -> Callable[[Message, Context, Next], Message]:
    """A mod for `ClientApp(mods=[...])` that defends each update before it is sent.

    An update that cannot be defended is replaced by an error. So is one past the `updates` that
    `local-dp` was given. Metrics pass as they are, but under `distributed-dp` the number of
    examples is set to 1: its shares of the noise add up only if all clients weigh the same.

    Args:
        spec: Defenses of the update, such as `"clip:norm=1+topk"`.
        sends: Whether the client's replies hold `"weights"` or `"differences"`.
    """
    channel, sends = parse_channel(spec), parse_sends(sends)
    if channel.cohort > 1:
        raise InputError("secure-agg is no mod of ours. Use Flower's secaggplus_mod for it.")
    if inside := channel.on("audio", "model").spec:
        raise InputError(f"A mod sees only the finished update. {inside} belongs in your training.")
    for claim in channel.void_claims:
        warnings.warn(claim, stacklevel=2)
    shares_noise = any(isinstance(stage.defense, DistributedDp) for stage in channel.stages)

    def mod(message: Message, context: Context, call_next: Next) -> Message:
        if message.metadata.message_type.partition(".")[0] != MessageType.TRAIN:
            return call_next(message, context)
        # Taken first: the client may take the arrays out of the message.
        before = weights_in(message) or {}
        reply = call_next(message, context)
        if (key := model_key(reply)) is None:
            return reply
        try:
            if len(reply.content.array_records) > 1:
                raise UnusableUtterance("the reply holds several array records")
            defended = _defended(channel, before, weights_in(reply) or {}, sends)
            _spend(channel, context)
        except UnusableUtterance as error:
            reason = f"fedasr withheld the update: {error}"
            return Message(Error(ErrorCode.MOD_FAILED_PRECONDITION, reason), reply_to=message)
        reply.content[key] = as_record(defended)
        for metrics in reply.content.metric_records.values() if shares_noise else ():
            metrics.update(dict.fromkeys(_WEIGHT_KEYS & set(metrics), 1))
        return reply

    return mod


def _defended(channel: Channel, before: Weights, after: Weights, sends: Sends) -> Weights:
    after = dict(after)
    if odd := [n for n, t in after.items() if n not in before or before[n].shape != t.shape]:
        raise UnusableUtterance(f"the server sent no array like {odd[0]!r} to compare it with")
    start = {name: before[name].to(tensor.dtype) for name, tensor in after.items()}
    twins = _twins(start, after)
    # Counters and other integer buffers go back as they came.
    names = [name for name, t in after.items() if t.is_floating_point() and name not in twins]
    _check_sends(sends, start, {name: after[name] for name in names})
    if sends == "differences":
        start = {name: torch.zeros_like(tensor) for name, tensor in start.items()}
    update = {name: after[name].float() - start[name].float() for name in names}
    # Unseeded: noise that the server could draw again would protect nothing.
    update = channel.alter_update(update, np.random.default_rng())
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


def _spend(channel: Channel, context: Context) -> None:
    if privacy := channel.privacy:
        sent = context.state.metric_records.get(_STATE, MetricRecord({"updates": 0}))["updates"]
        if not isinstance(sent, int) or sent >= privacy.updates:
            spent = counted(privacy.updates, "update")
            raise UnusableUtterance(f"epsilon was spent on {spent}. Raise updates= in the spec")
        context.state[_STATE] = MetricRecord({"updates": sent + 1})
