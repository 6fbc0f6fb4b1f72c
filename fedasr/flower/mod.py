"""The client mods for a user's own app: defenses alone, or with a secure sum."""

import secrets
from collections.abc import Callable, Collection

import torch
from cryptography.fernet import InvalidToken
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key

from fedasr.defenses.after_training import COARSEST_STEP
from fedasr.defenses.guard import Guard
from fedasr.defenses.specs import DeviceSpec, device_defenses
from fedasr.errors import (
    AuditError,
    GuardRefusal,
    InputError,
    Refusal,
    UnusableUtterance,
    first_line,
)
from fedasr.flower.budget import own_folder, spend
from fedasr.flower.messages import EXAMPLES, LIST_IT_LAST, METRICS, as_record, as_weights, model_key
from fedasr.flower.protection import Metrics, Next, Protection, defended, is_for_training, withheld
from fedasr.flower.secagg import RoundCheck
from fedasr.flower.secure_sum import MASKED, PACKET, Member, Packet, Terms
from fedasr.models.weights import Sends, Weights, parse_sends
from fedasr.storage.files import lock_in, write_private

Mod = Callable[[Message, Context, Next], Message]
_LEGACY_MODEL, _STATE = "fitins.parameters", "fedasr-member"


def defense_mod(
    spec: DeviceSpec,
    *,
    sends: Sends = "weights",
    allow: Collection[str] = (),
    guard: Guard | None = None,
) -> Mod:
    """Makes a mod for `ClientApp(mods=[...])` that defends each update. List it last.

        app = ClientApp(mods=[fedasr.defense_mod("local-dp:epsilon=3,norm=0.01,updates=2")])

    Under `local-dp` or `distributed-dp`, nothing that depends on the speech leaves but the noisy
    arrays, and each update is paid for in the device's ledger. `distributed-dp` is sent only into
    Flower's SecAgg+; on the Message API, use `secure_mod`. Other specs change only the arrays.

    Args:
        spec: Defenses of the update, such as `"clip:norm=1+topk"`, or your own.
        sends: Whether the client's replies hold `"weights"` or `"differences"`.
        allow: What else may leave, outside the guarantee: metrics of training by name, such as
            `"loss"`, and replies to a type of message, such as `"evaluate"`.
        guard: Checks the weights before the client sees them. A refusal spends no budget.
    """
    defenses, sends = device_defenses(spec), parse_sends(sends)
    if defenses.cohort > 1:
        raise InputError("defense_mod does not sum. For secure-agg, use fedasr.secure_mod.")
    protection = Protection.of(defenses, sends, allow) if defenses.privacy else None
    needs_sum = protection and protection.privacy.guarantee.cohort > 1
    round_check = RoundCheck() if needs_sum else None

    def mod(message: Message, context: Context, call_next: Next) -> Message:
        # `secaggplus_mod` takes the stage out of this record before it calls on.
        protocol = message.content.config_records.get(RECORD_KEY_CONFIGS)
        if protocol is not None and Key.STAGE in protocol:
            return withheld(message, f"SecAgg+ would hide it from this mod. {LIST_IT_LAST}")
        try:
            _check_guard(guard, message)
            if not is_for_training(message):
                if protection:
                    return protection.answer_other(message, context, call_next)
                return call_next(message, context)
            if not protection:
                return defended(defenses, sends, message, context, call_next)
            if round_check:
                round_check(protection.privacy, sends, message, context)
            return _private(protection, bool(round_check), message, context, call_next)
        except (Refusal, UnusableUtterance) as error:
            refusal = withheld(message, str(error))
            if protocol is None:
                return refusal
            # `secaggplus_mod` cannot pass an error on, and would fail with one of its own.
            raise AuditError(refusal.error.reason) from None

    return mod


def _check_guard(guard: Guard | None, message: Message) -> None:
    """Checks all arrays in any message: a client may load those and train on them later."""
    for record in message.content.array_records.values():
        if guard and (why := guard.refusal(as_weights(record))):
            raise GuardRefusal(why)


def _private(
    protection: Protection, is_summed: bool, message: Message, context: Context, call_next: Next
) -> Message:
    """A new reply, which shares nothing with the client's."""
    received, key = protection.admit(message, ties=not is_summed), str(model_key(message))
    types = {n: _fine_type(received.weights[n], protection) for n in received.names}
    spend(protection.privacy, context)
    update, metrics = protection.train(received, message, context, call_next)
    if is_summed:
        # Every value gets noise of its own. Otherwise a server could send the other devices
        # counters or twins where one device has weights, and find only that one's noise there.
        zeros = {name: torch.zeros(tensor.shape) for name, tensor in received.weights.items()}
        arrays: Weights = protection.noisy(zeros | update)
        metrics[EXAMPLES] = 1
    else:
        arrays = received.arrays(protection.noisy(update), protection.sends, types)
    return Message(_content(key, arrays, metrics), reply_to=message)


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


def _content(key: str, arrays: Weights, metrics: Metrics) -> RecordDict:
    if key != _LEGACY_MODEL:
        return RecordDict({key: as_record(arrays), METRICS: MetricRecord({**metrics})})
    content = RecordDict({"fitres.parameters": as_record(arrays)})
    content["fitres.num_examples"] = MetricRecord({"num_examples": metrics.pop(EXAMPLES)})
    content["fitres.metrics"] = ConfigRecord({**metrics})
    content["fitres.status"] = ConfigRecord({"code": 0, "message": "Success"})
    return content


def secure_mod(
    spec: DeviceSpec,
    *,
    sends: Sends = "weights",
    allow: Collection[str] = (),
    guard: Guard | None = None,
) -> Mod:
    """Makes a mod for `ClientApp(mods=[...])` that sends each update only into a secure sum.

        spec = "distributed-dp:epsilon=3,norm=0.01,updates=20,cohort=434"
        app = ClientApp(mods=[fedasr.secure_mod(spec)])

    It clips the update, adds the noise, pays in the device's ledger, and masks the result. Nothing
    else that depends on the speech leaves. The server wraps its strategy in `SecureAggregation`.

    Args:
        spec: Defenses of the update with `distributed-dp` or `local-dp`, as on the server.
        sends: Whether the client's replies hold `"weights"` or `"differences"`.
        allow: What else may leave, outside the guarantee: metrics of training by name, such as
            `"loss"`, and replies to a type of message, such as `"evaluate"`.
        guard: Checks the weights before the client sees them. A refusal spends no budget.
    """
    protection = Protection.of(device_defenses(spec), sends, allow)
    terms = Terms.of(protection.defenses)

    def mod(message: Message, context: Context, call_next: Next) -> Message:
        try:
            _check_guard(guard, message)
            if not is_for_training(message):
                return protection.answer_other(message, context, call_next)
            content = _answer(protection, terms, message, context, call_next)
        except InvalidToken:
            return withheld(message, "a letter from another device was altered")
        except ValueError as error:
            return withheld(message, first_line(error))
        return Message(content, reply_to=message)

    return mod


def _answer(
    protection: Protection, terms: Terms, message: Message, context: Context, call_next: Next
) -> RecordDict:
    # Put back only on success: a refusal ends the round, and its keys are gone.
    stored = context.state.pop(_STATE, None)
    if PACKET not in message.content.config_records:
        raise Refusal(
            "this message is part of no secure sum. Wrap the strategy in fedasr.SecureAggregation"
        )
    asked, content = Packet.read(message), RecordDict()
    del message.content[PACKET]
    answer = Packet(stage=asked.stage, sends=protection.sends)
    if asked.stage == "setup":
        if asked.terms != str(terms):
            raise Refusal(f"the server's spec is not this device's, which is {terms}")
        spend(protection.privacy, context, dry_run=True)
        turn = _next_turn(context, None)
        member = Member.new(message.metadata.dst_node_id, context.run_id, terms)
        answer.roster = {member.node: member.public_keys}
    elif stored is None:
        raise Refusal(f"the stage {asked.stage} belongs to no round of this device")
    else:
        turn = _next_turn(context, str(stored["turn"]))
        member = Member.model_validate_json(str(stored["json"]))
    match asked.stage:
        case "share":
            answer.letters = member.share(asked.roster)
        case "mask":
            member.join(asked.letters)
            received = protection.admit(message)
            update, metrics = protection.train(received, message, context, call_next)
            noisy = protection.noisy(update)
            values = torch.cat([noisy[name].flatten() for name in received.names])
            content[MASKED] = ArrayRecord([member.masked(values.numpy())])
            content[METRICS] = MetricRecord({**metrics})
        case "confirm":
            is_paid = member.stage == "confirm"
            answer.letters = member.confirm(asked.members)
            if not is_paid:
                spend(protection.privacy, context)
        case "unmask":
            answer.shares = member.unmask(asked.letters)
    if asked.stage != "unmask":
        context.state[_STATE] = ConfigRecord({**member.as_record(), "turn": turn})
    content[PACKET] = answer.as_record()
    return content


def _next_turn(context: Context, turn: str | None) -> str:
    """Makes sure that the stored keys answer one message only. `None` begins a round.

    A SuperNode may handle two messages at once, each with a copy of the context. Two updates under
    the same masks would give their difference away, so the disk says which copy is the present one.
    """
    following = secrets.token_hex()
    if folder := own_folder(context):
        with lock_in(folder, "turn"):
            path = folder / "turns" / str(context.run_id)
            if turn is not None and not (path.exists() and path.read_text() == turn):
                raise Refusal("this step of the round has been answered before")
            write_private(path, following)
    return following
