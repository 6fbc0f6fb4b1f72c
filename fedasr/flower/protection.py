"""What both mods do under a guarantee, so that only the noisy update depends on the speech.

Every refusal comes before the client runs. From then on the device always answers, in a form that
W_g and the spec have fixed: a refusal that the speech had caused would tell the server about it.
"""

import math
import secrets
from collections.abc import Callable, Collection, Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Context, Message, MessageType, MetricRecord, RecordDict
from randomgen import ChaCha

from fedasr.defenses.after_training import Clip, LocalDp, TopK
from fedasr.defenses.defense import Update
from fedasr.defenses.specs import Defenses
from fedasr.errors import InputError, NotFinite, Refusal, failing_as
from fedasr.flower.arrays import Blueprint, GlobalArrays, log
from fedasr.flower.deadline import Deadline
from fedasr.flower.messages import (
    EXAMPLES,
    METRICS,
    arrays_in,
    as_record,
    as_weights,
    category,
    model_key,
    weights_in,
)
from fedasr.flower.node import pay
from fedasr.models.weights import Sends, all_finite, parse_sends

Next = Callable[[Message, Context], Message]
_OTHER_MESSAGES = ("evaluate", "query", "get_parameters", "get_properties")


@dataclass(frozen=True)
class Protection:
    """A device trains and answers under its own terms. No message or run config changes them."""

    defenses: Defenses
    privacy: LocalDp
    sends: Sends
    allowed: Collection[str]
    blueprint: Blueprint | None
    reply_after: float | None
    stand_ins: RecordDict
    """What a failed client sends for the allowed values."""

    @classmethod
    def of(
        cls, defenses: Defenses, sends: Sends, allow: Collection[str], network: Any, seconds: Any
    ) -> "Protection":
        assert defenses.privacy
        with failing_as("allow takes names, or names with their values on failure", TypeError):
            allowed = (allow,) if isinstance(allow, str) else tuple(allow)
            values = allow if isinstance(allow, Mapping) else {}
            flags: Any = {name: v for name, v in values.items() if isinstance(v, bool | str)}
            numbers = {name: v for name, v in values.items() if name not in flags and v is not None}
            stand_ins = RecordDict({METRICS: MetricRecord(numbers), "config": ConfigRecord(flags)})
        if any(category(name) == MessageType.TRAIN for name in allowed):
            raise InputError("A reply to train cannot pass whole. Allow its metrics by name.")
        if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds < 1e6):
            raise InputError(f"reply_after is a number of seconds above 0, and not {seconds!r}.")
        blueprint, sends = Blueprint.of(network), parse_sends(sends)
        return cls(defenses, defenses.privacy, sends, allowed, blueprint, seconds, stand_ins)

    def answer_other(self, message: Message, context: Context, call_next: Next) -> Message:
        """A message that is not for training reaches the client only if its type is allowed."""
        kind = message.metadata.message_type
        if category(kind) not in _OTHER_MESSAGES or {kind, category(kind)}.isdisjoint(self.allowed):
            raise Refusal(f"the guarantee covers no reply to {kind!r}. allow= can let it pass")
        try:
            return call_next(message, context)
        except Exception:
            # Flower would send the server its text.
            log.exception("The client failed.")
            raise Refusal("the client failed. The cause is in the device's log") from None

    def admit(self, message: Message) -> GlobalArrays:
        """Checks the incoming weights, and decodes them before a client can write to them."""
        sent = GlobalArrays.of(dict(weights_in(message) or {}), self.blueprint)
        if odd := [name for name in sent.names if not sent.weights[name].isfinite().all()]:
            mask = "" if self.blueprint else f". If {odd[0]!r} is a mask, give the mod network="
            raise Refusal(f"the server sent weights that are not finite{mask}")
        return sent

    def train(
        self, sent: GlobalArrays, message: Message, context: Context, client: Next, due: Deadline
    ) -> tuple[Update, RecordDict]:
        """Pays, and returns the noisy update with the allowed records. A failure gives noise."""
        pay(self.privacy, context)
        stages, key = self.defenses.stages, str(model_key(message))
        cut = next(at for at, stage in enumerate(stages) if stage.defense is self.privacy)

        def attempt() -> tuple[Update, RecordDict]:
            if (reply := client(deepcopy(message), context)).has_error():
                raise Refusal(reply.error.reason)
            own = reply.content.array_records.get(key)
            update = sent.update(as_weights(own) if own else arrays_in(reply), self.sends)
            update = Defenses(stages[:cut]).alter_update(update, secret_generator())
            update = {name: update[name].float().cpu().contiguous() for name in sent.names}
            if not all_finite(update.values()):
                raise NotFinite
            return update, self._allowed_in(reply.content)

        try:
            update, records = due.run(attempt)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            log.error("fedasr sends noise alone, as the client gave no usable update: %r", error)
            update, records = sent.zeros(), self._allowed_in(self.stand_ins)
        return Defenses(stages[cut:]).alter_update(update, secret_generator()), records

    def _allowed_in(self, content: RecordDict) -> RecordDict:
        """Each value keeps its record and its type. Stock strategies need the same metrics from
        all devices, so each name is also among those, as a number or as NaN.
        """
        names = [name for name in self.allowed if category(name) not in _OTHER_MESSAGES]
        numbers: dict[str, Any] = dict.fromkeys(names, math.nan) | {EXAMPLES: 1}
        kept = RecordDict()
        records: dict[str, Any] = {**content.metric_records, **content.config_records}
        for key, record in records.items():
            values = {EXAMPLES if n == "num_examples" else n: v for n, v in record.items()}
            if values := {name: values[name] for name in names if name in values}:
                kept[key] = type(record)(values)
                numbers |= {n: v + 0 for n, v in values.items() if isinstance(v, int | float)}
        key = next(iter(kept.metric_records), METRICS)
        kept[key] = MetricRecord(numbers | dict(kept.metric_records.get(key, {})))
        return kept


def defended(
    defenses: Defenses, sends: Sends, blueprint: Blueprint | None, before: Message, reply: Message
) -> Message:
    """Without a guarantee, the client's reply keeps all but the values of its arrays."""
    sent, after = weights_in(before) or {}, arrays_in(reply)
    start = {name: sent[name].to(tensor.dtype) for name, tensor in after.items() if name in sent}
    if not start:
        raise Refusal(f"the server sent no array like {next(iter(after))!r} to compare it with")
    # These two only shorten a step. Any other defense could turn a running variance negative.
    if all(isinstance(stage.defense, Clip | TopK) for stage in defenses.stages):
        received = GlobalArrays(start, [name for name in start if start[name].is_floating_point()])
    else:
        received = GlobalArrays.of(start, blueprint)
    update = defenses.alter_update(received.update(after, sends), secret_generator())
    types = {name: tensor.dtype for name, tensor in start.items()}
    reply.content[str(model_key(reply))] = as_record(received.arrays(update, sends, types))
    return reply


def secret_generator() -> np.random.Generator:
    """ChaCha20 with a fresh key. NumPy's own generators can be predicted from their output."""
    return np.random.Generator(ChaCha(key=secrets.randbits(256), rounds=20))
