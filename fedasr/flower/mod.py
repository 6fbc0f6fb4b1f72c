"""The client mods for a user's own app: defenses alone, or with secure aggregation."""

from collections.abc import Callable, Collection
from copy import deepcopy
from dataclasses import dataclass
from functools import partial

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key

from fedasr import errors
from fedasr.defenses.after_training import COARSEST_STEP
from fedasr.defenses.guard import Guard
from fedasr.defenses.own_app import DeviceSpec, device_defenses
from fedasr.errors import InputError, Refusal
from fedasr.flower import messages, node
from fedasr.flower.arrays import Blueprint, log
from fedasr.flower.deadline import Deadline
from fedasr.flower.messages import EXAMPLES, as_record, is_for_training, model_key
from fedasr.flower.protection import Next, Protection, defended
from fedasr.flower.secure_sum import MASKED, PACKET, Member, Packet, Terms
from fedasr.models.weights import Sends, Weights, parse_sends

_LEGACY_MODEL, _STATE = "fitins.parameters", "fedasr-member"


@dataclass(frozen=True)
class Mod:
    """This is a Flower mod. Put it around an app with `wrap`, or into `ClientApp(mods=[...])`."""

    _train: Callable[[Message, Context, Next], Message]
    _protection: Protection | None
    _guard: Guard | None

    def wrap(self, app: ClientApp) -> ClientApp:
        """Returns the app behind this mod, which then also covers its `lifespan` and other mods."""
        mod = self

        class Wrapped(ClientApp):
            train, evaluate, query, lifespan = app.train, app.evaluate, app.query, app.lifespan

            def __call__(self, message: Message, context: Context) -> Message:
                return mod(message, context, app)

        return Wrapped()

    def __call__(self, message: Message, context: Context, call_next: Next) -> Message:
        # `secaggplus_mod` takes the stage out of this record before it calls on.
        protocol = message.content.config_records.get(RECORD_KEY_CONFIGS)
        if protocol is not None and Key.STAGE in protocol:
            hidden = Refusal(f"SecAgg+ would hide it from this mod. {messages.LIST_IT_LAST}")
            return _withheld(message, hidden)
        try:
            # In any message: a client may load the arrays, and train on them later.
            for record in message.content.array_records.values():
                if self._guard and (why := self._guard.refusal(messages.as_weights(record))):
                    raise errors.GuardRefusal(why)
            if is_for_training(message):
                return self._train(message, context, call_next)
            if self._protection:
                return self._protection.answer_other(message, context, call_next)
            return call_next(message, context)
        except (Refusal, errors.UnusableUtterance) as error:
            refusal = _withheld(message, error)
            if protocol is None:
                return refusal
            # `secaggplus_mod` cannot pass an error on, and would fail with one of its own.
            raise errors.AuditError(refusal.error.reason) from None


def defense_mod(
    spec: DeviceSpec,
    *,
    sends: Sends = "weights",
    allow: Collection[str] = (),
    guard: Guard | None = None,
    network: torch.nn.Module | None = None,
    reply_after: float | None = None,
) -> Mod:
    """Makes a mod that defends each update on the device, with no change to the server.

        app = fedasr.defense_mod("local-dp:epsilon=3,norm=0.01,updates=2").wrap(ClientApp())

    Under `local-dp`, nothing that depends on the speech leaves but the noisy arrays, and each
    update is paid for in the device's ledger. Other specs change only the arrays.

    Args:
        spec: Defenses of the update, such as `"clip:norm=1+topk"`, or your own.
        sends: Whether the client's replies hold `"weights"` or `"differences"`.
        allow: What else may leave, outside the guarantee: values in a reply to training by name,
            such as `"loss"`, and replies to a type of message, such as `"evaluate"`. A failed
            client sends NaN, or the value that a mapping such as `{"seconds": 1.0}` gives.
        guard: Checks the weights before the client sees them. A refusal spends no budget.
        network: Says which arrays are trained and which are tied, if the server sends others too.
        reply_after: The reply to training leaves after so many seconds. A client that has
            not finished after nine tenths of them is stopped, and noise is sent alone.
    """
    defenses, sends = device_defenses(spec, needs_noise=reply_after is not None), parse_sends(sends)
    if defenses.smallest_sum > 1:
        raise InputError(
            "secure-agg and distributed-dp need secure aggregation. Use fedasr.secure_mod on the "
            "devices and fedasr.SecureAggregation on the server, or use local-dp."
        )
    if defenses.privacy:
        protection = Protection.of(defenses, sends, allow, network, reply_after)
        return Mod(partial(_alone, protection), protection, guard)
    blueprint = Blueprint.of(network)

    def train(message: Message, context: Context, call_next: Next) -> Message:
        if (reply := call_next(deepcopy(message), context)).has_error():
            return reply
        return defended(defenses, sends, blueprint, message, reply)

    return Mod(train, None, guard)


def secure_mod(
    spec: DeviceSpec,
    *,
    sends: Sends = "weights",
    allow: Collection[str] = (),
    guard: Guard | None = None,
    network: torch.nn.Module | None = None,
    reply_after: float | None = None,
) -> Mod:
    """Makes a mod that sends each update only into secure aggregation.

        spec = "secure-agg:cohort=434,enrolled=true+distributed-dp:epsilon=3,norm=0.01,updates=20"
        app = fedasr.secure_mod(spec, reply_after=120).wrap(ClientApp())

    It pays in the device's ledger, trains, clips the update, adds noise, and masks the result. The
    server wraps its strategy in `SecureAggregation`, with the same `spec`. That needs
    `distributed-dp` or `local-dp`. The other arguments are those of `defense_mod`.
    """
    protection = Protection.of(device_defenses(spec), sends, allow, network, reply_after)
    return Mod(partial(_in_sum, protection, Terms.of(protection.defenses)), protection, guard)


def _withheld(message: Message, why: Exception) -> Message:
    reason = f"fedasr withheld the {'update' if is_for_training(message) else 'reply'}: {why}"
    log.warning("%s", reason)
    is_spent = isinstance(why, errors.BudgetSpent)
    code = messages.SPENT if is_spent else ErrorCode.MOD_FAILED_PRECONDITION
    return Message(Error(code, reason), reply_to=message)


def _alone(protection: Protection, message: Message, context: Context, client: Next) -> Message:
    """Returns a new reply, which shares nothing with the client's."""
    due, sent = Deadline(protection.reply_after), protection.admit(message)
    types = {name: _fine_type(sent.weights[name], protection) for name in sent.names}
    noisy, records = protection.train(sent, message, context, client, due)
    arrays, key = sent.arrays(noisy, protection.sends, types), str(model_key(message))
    spec = protection.defenses.privacy_spec
    if key == _LEGACY_MODEL:
        content = _legacy_content(arrays, records, spec)
    else:
        content = RecordDict({**records, key: as_record(arrays)})
        content[messages.SPEC] = ConfigRecord({"spec": spec})
        if protection.sends != "weights":
            content.config_records[messages.SPEC]["sends"] = protection.sends
    due.wait()
    return Message(content, reply_to=message)


def _fine_type(weights: torch.Tensor, protection: Protection) -> torch.dtype:
    """The type of the weights, or the first wider one whose rounding leaves the noise whole."""
    privacy = protection.privacy
    largest = privacy.reach + (float(weights.abs().max()) if protection.sends == "weights" else 0)
    for wider in (weights.dtype, torch.float32, torch.float64):
        kind = torch.finfo(dtype := torch.promote_types(weights.dtype, wider))
        step = kind.eps * max(largest, kind.tiny)
        if step <= COARSEST_STEP * privacy.deviation and largest < kind.max:
            return dtype
    raise Refusal("the weights are so large that rounding would remove the noise")


def _legacy_content(arrays: Weights, records: RecordDict, spec: str) -> RecordDict:
    """A `FitRes` has no place for the spec but its status."""
    (numbers,) = records.metric_records.values()
    values = {**numbers, **records.config_records.get("fitres.metrics", ConfigRecord())}
    content = RecordDict({"fitres.parameters": as_record(arrays)})
    content["fitres.num_examples"] = MetricRecord({"num_examples": numbers[EXAMPLES]})
    content["fitres.metrics"] = ConfigRecord({n: v for n, v in values.items() if n != EXAMPLES})
    content["fitres.status"] = ConfigRecord({"code": 0, "message": spec})
    return content


def _in_sum(
    protection: Protection, terms: Terms, message: Message, context: Context, client: Next
) -> Message:
    # Put back only on success: a refusal ends the round, and its keys are gone.
    due, stored = Deadline(protection.reply_after), context.state.pop(_STATE, None)
    asked, content = Packet.read(message), RecordDict()
    del message.content[PACKET]
    answer = Packet(stage=asked.stage, sends=protection.sends)
    if asked.stage == "setup":
        if asked.terms != terms.spec:
            raise Refusal(f"the server's spec is not this device's, which is {terms.spec}")
        node.pay(protection.privacy, context, dry_run=True)
        turn = node.next_turn(context, None)
        member = Member(node=message.metadata.dst_node_id, run=context.run_id, terms=terms)
    elif stored is None:
        raise Refusal(f"the stage {asked.stage} belongs to no round of this device")
    else:
        turn = node.next_turn(context, str(stored["turn"]))
        member = Member.model_validate_json(str(stored["json"]))
    credentials = node.credentials(context) if terms.enrolled else None
    match asked.stage:
        case "setup":
            answer.terms, answer.roster = terms.spec, {member.node: member.advertise(credentials)}
        case "share":
            answer.sealed = member.share(asked.roster, credentials)
        case "mask":
            member.join(asked.sealed)
            sent = protection.admit(message)
            noisy, content = protection.train(sent, message, context, client, due)
            values = torch.cat([noisy[name].flatten() for name in sent.names])
            content[MASKED] = ArrayRecord([member.masked(values.numpy())])
            answer.names, answer.ties = sent.names, sent.ties
        case "confirm":
            answer.sealed = member.confirm(asked.members)
        case "unmask":
            answer.shares = member.unmask(asked.sealed)
    if asked.stage != "unmask":
        context.state[_STATE] = ConfigRecord({**member.as_record(), "turn": turn})
    content[PACKET] = answer.as_record()
    if asked.stage == "mask":
        due.wait()
    return Message(content, reply_to=message)
