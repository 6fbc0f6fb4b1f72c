"""The device's side of the secure sum on the Message API."""

import secrets
from collections.abc import Collection

import torch
from cryptography.fernet import InvalidToken
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict

from fedasr.defenses.guard import Guard
from fedasr.errors import Refusal, first_line
from fedasr.flower.budget import check_budget, own_folder, spend
from fedasr.flower.messages import METRICS
from fedasr.flower.protection import (
    DeviceSpec,
    Mod,
    Next,
    Protection,
    check_guard,
    device_channel,
    is_for_training,
    withheld,
)
from fedasr.flower.secure_sum import MASKED, PACKET, Member, Packet, Terms
from fedasr.models.weights import Sends
from fedasr.storage.files import lock_in, write_private

_STATE = "fedasr-member"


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
    protection = Protection.of(device_channel(spec), sends, allow)
    terms = Terms.of(protection.channel)

    def mod(message: Message, context: Context, call_next: Next) -> Message:
        try:
            check_guard(guard, message)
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
        check_budget(protection.privacy, context)
        turn, member = (
            _next_turn(context, None),
            Member.new(message.metadata.dst_node_id, context.run_id, terms),
        )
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
