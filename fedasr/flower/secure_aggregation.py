"""The server's side of secure aggregation on the Message API."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, cast

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedasr.defenses.own_app import DeviceSpec, device_defenses
from fedasr.errors import InputError, Refusal, first_line, printable
from fedasr.flower import primitives
from fedasr.flower.arrays import GlobalArrays, log
from fedasr.flower.messages import EXAMPLES, SPEC, as_record, as_weights, is_for_training, model_key
from fedasr.flower.round_robin import Fleet, RoundRobinFedAvg
from fedasr.flower.secure_sum import MASKED, PACKET, MaskedSum, Packet, Roster, Stage, Terms
from fedasr.models.weights import Sends, shapes_of

SUM = "fedasr-sum"
"""The record that marks a reply's arrays as the mean of so many `devices`.

If devices sent records that are no part of the protocol, it names those as `extras`.
"""
_TIMEOUT = 3600.0
"""As in Flower's `Strategy.start`."""
_Form = Callable[[Message], Hashable]
"""It returns what all sound replies at a stage have in common, and raises for a malformed one."""
Aggregated = tuple[ArrayRecord | None, MetricRecord | None]


class Wrapper(Strategy):
    """A wrapper passes on to its strategy all that it does not override."""

    strategy: Strategy

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "strategy"), name)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self.strategy.configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregated:
        return self.strategy.aggregate_train(server_round, replies)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self.strategy.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self.strategy.aggregate_evaluate(server_round, replies)

    def summary(self) -> None:
        self.strategy.summary()


class SecureAggregation(Wrapper):
    """Secure aggregation wraps a strategy, which then sees only each round's mean.

        fedasr.SecureAggregation(strategy, spec).start(grid, arrays, num_rounds=200)

    The devices run `secure_mod`. The strategy gets one reply for each device in the sum, all with
    the same mean, and an error for each lost device. Flower's strategies and `RoundRobinFedAvg` get
    the mean as weights; an `aggregate_train` of your own gets weights or differences, as the
    clients return them. No device is asked to train once too few have any budget left.

    Args:
        strategy: Any strategy of the Message API.
        spec: The same as the devices'.
    """

    def __init__(self, strategy: Strategy, spec: DeviceSpec) -> None:
        if not isinstance(strategy, Strategy):
            given = type(strategy).__name__
            raise InputError(f"Expected a strategy of flwr.serverapp.strategy, not {given}.")
        self.strategy, self._terms = strategy, Terms.of(device_defenses(spec))
        self._fleet = Fleet()

    def start(self, grid: Grid, *args: Any, **kwargs: Any) -> Result:
        """Runs the wrapped strategy's own loop. Its `timeout` holds for each stage of a sum."""
        return self.strategy.start(cast(Grid, _SummingGrid(grid, self)), *args, **kwargs)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Has the devices exchange keys, and returns the messages that make them train."""
        messages = self.strategy.configure_train(server_round, arrays, config, grid)
        self._round = _Round(self, grid, messages, _TIMEOUT)
        return self._round.begin()

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregated:
        """Opens the round's sum, and hands its mean to the wrapped strategy."""
        return self.strategy.aggregate_train(server_round, self._round.finish(replies))


class _SummingGrid:
    def __init__(self, grid: Grid, owner: SecureAggregation) -> None:
        self._grid, self._owner = grid, owner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        messages = list(messages)
        round_ = _Round(self._owner, self._grid, filter(is_for_training, messages), timeout)
        others = [message for message in messages if not is_for_training(message)]
        return [*round_.finish(round_.send(round_.begin())), *round_.send(others)]


class _Round:
    def __init__(
        self, owner: SecureAggregation, grid: Grid, asked: Iterable[Message], timeout: float | None
    ) -> None:
        self._terms, self._wants_weights = owner._terms, is_flowers_own(owner.strategy)
        self._weight_keys = EXAMPLES, getattr(owner.strategy, "weighted_by_key", EXAMPLES)
        self._fleet, self._grid, self._timeout = owner._fleet, grid, timeout
        self._asked = {message.metadata.dst_node_id: message for message in asked}
        if self._asked and not self._fleet.left(grid, self._terms.cohort):
            self._asked = {}
        self._quorum, self._halt = self._terms.cohort, ""
        self._lost: dict[int, Error] = {}
        self._extras: set[str] = set()

    def begin(self) -> list[Message]:
        setup = Packet(stage="setup", terms=self._terms.spec)
        keys = self._ask(dict.fromkeys(self._asked, setup), self._check_keys)
        offered = {node: packet.roster[node] for node, packet in keys.items()}
        share = Packet(stage="share", roster=offered)
        # The devices leave out of the roster whoever has no valid certificate.
        self._joined = self._ask(dict.fromkeys(keys, share), _addressees)
        counted = next((packet.sealed for packet in self._joined.values()), {})
        self._roster: Roster = {node: offered[node] for node in offered if node in counted}
        self._quorum = self._terms.quorum(len(self._roster))
        return [self._message(*each) for each in _delivered("mask", self._joined).items()]

    def finish(self, replies: Iterable[Message]) -> list[Message]:
        trained = self._hear(self._joined, replies, "mask", self._form_of_update)
        survivors = Packet(stage="confirm", members=list(trained))
        confirmed = self._ask(dict.fromkeys(trained, survivors), _addressees)
        summed = {}
        try:
            if confirmed:
                summed = self._opened(trained, confirmed)
                log.info("The aggregate holds %d of %d devices.", len(summed), len(self._asked))
        except Refusal as error:
            self._halt = str(error)
        if self._halt:
            log.warning("The round is halted, and the model stays as it was: %s.", self._halt)
        halted = Error(ErrorCode.UNKNOWN, self._halt)
        return [
            Message(summed[node], reply_to=asked)
            if node in summed
            else Message(self._lost.get(node, halted), reply_to=asked)
            for node, asked in self._asked.items()
        ]

    def send(self, messages: list[Message]) -> Iterable[Message]:
        return self._grid.send_and_receive(messages, timeout=self._timeout) if messages else []

    def _opened(
        self, trained: Mapping[int, Message], confirmed: Mapping[int, Packet]
    ) -> dict[int, RecordDict]:
        # A device that is lost after it trained stays in the sum: its neighbors answer for it.
        self._quorum = 0
        answers = self._ask(_delivered("unmask", confirmed), lambda reply: None)
        masked = {node: _masked_in(reply) for node, reply in trained.items()}
        shares = {node: packet.shares for node, packet in answers.items()}
        mean = MaskedSum(self._terms, self._roster, self._joined, masked).mean(shares)
        form = Packet.read(trained[first := next(iter(trained))])
        start = _mean_sent([self._asked[node] for node in trained], form)
        arrays = _as_arrays(start, mean, "weights" if self._wants_weights else form.sends)
        ours: dict[str, Any] = {
            str(model_key(self._asked[first])): arrays,
            SPEC: ConfigRecord({"spec": self._terms.spec}),
            SUM: ConfigRecord({"devices": len(trained)}),
        }
        if self._extras:
            ours[SUM]["extras"] = sorted(self._extras)
        return {node: RecordDict(_passed_on(reply) | ours) for node, reply in trained.items()}

    def _ask(self, packets: Mapping[int, Packet], form: _Form) -> dict[int, Packet]:
        if not packets:
            return {}
        replies = self.send([self._message(*each) for each in packets.items()])
        heard = self._hear(packets, replies, next(iter(packets.values())).stage, form)
        return {node: Packet.read(reply) for node, reply in heard.items()}

    def _hear(
        self, nodes: Iterable[int], replies: Iterable[Message], stage: Stage, form: _Form
    ) -> dict[int, Message]:
        """Returns the replies that have the commonest form, or none if they are too few."""
        by_node, forms = {reply.metadata.src_node_id: reply for reply in replies}, {}
        for node in (nodes := list(nodes)):
            if (reply := by_node.get(node)) is None:
                self._lost[node] = Error(ErrorCode.UNKNOWN, f"no reply came at the stage {stage}")
            elif reply.has_error():
                self._lost[node] = reply.error
                self._fleet.note(reply)
            else:
                try:
                    forms[node] = Packet.read(reply).sends, form(reply)
                except Exception as error:  # NumPy's parser of headers raises errors of many kinds.
                    why = f"its reply at the stage {stage} is malformed: {first_line(error)}"
                    self._lost[node] = Error(ErrorCode.UNKNOWN, why)
        usual = [each for each, _ in Counter(forms.values()).most_common(1)]
        heard = {node: by_node[node] for node in forms if forms[node] in usual}
        for node in forms.keys() - heard:
            self._lost[node] = Error(ErrorCode.UNKNOWN, f"it is at odds with the rest at {stage}")
        self._note_extras(by_node.values(), heard if stage == "mask" else {})
        if nodes and len(heard) < self._quorum:
            self._halt = f"it had {len(heard)} devices at {stage}, and needs {self._quorum}"
            for reason, count in Counter(e.reason for e in self._lost.values()).most_common(1):
                self._halt += f". The commonest cause, for {count}: {printable(str(reason))}"
            return {}
        return heard

    def _note_extras(self, replies: Iterable[Message], trained: Mapping[int, Message]) -> None:
        """`verify` has to learn what the replies held that the strategy will never see."""
        passed_on = {name for reply in trained.values() for name in _names_in(_passed_on(reply))}
        protocol = (PACKET, MASKED) if trained else (PACKET,)
        for reply in replies:
            if reply.has_content():
                others = {key: each for key, each in reply.content.items() if key not in protocol}
                self._extras |= _names_in(others) - passed_on

    def _check_keys(self, reply: Message) -> None:
        packet, node = Packet.read(reply), reply.metadata.src_node_id
        if packet.terms != self._terms.spec or not packet.sends:
            raise ValueError("it does not run fedasr.secure_mod with this spec")
        keys = dict(enumerate((packet.roster[node].mask, packet.roster[node].cipher)))
        primitives.agreed_keys(primitives.new_secret(), node, keys)

    def _form_of_update(self, reply: Message) -> Hashable:
        """Stock strategies raise unless all replies have the same metrics, with a sound weight."""
        packet, asked = Packet.read(reply), self._asked[reply.metadata.src_node_id]
        sent, masked = asked.content.array_records[str(model_key(asked))], _masked_in(reply)
        size = sum(math.prod(sent[name].shape) for name in packet.names)
        if not size or masked.shape != (size,) or masked.dtype != primitives.WORD:
            raise ValueError("its update does not fit the weights")
        metrics: Mapping[str, Any] = reply.content.metric_records
        for name in self._weight_keys:
            if not all(0 < record.get(name, 1) < math.inf for record in metrics.values()):
                raise ValueError(f"its {name} is not above 0")
        size_of: Any = np.shape if self._wants_weights else np.ndim
        sizes = {(key, n, size_of(v)) for key in metrics for n, v in metrics[key].items()}
        records = frozenset({*_names_in(_passed_on(reply)), *sizes})
        return tuple(packet.names), str(packet.ties), records

    def _message(self, node: int, packet: Packet) -> Message:
        asked = self._asked[node]
        records = asked.content if packet.stage == "mask" else {}
        content, about = RecordDict({**records, PACKET: packet.as_record()}), asked.metadata
        return Message(content, node, about.message_type, group_id=about.group_id, ttl=about.ttl)


def _addressees(reply: Message) -> Hashable:
    addressees = frozenset(Packet.read(reply).sealed)
    if reply.metadata.src_node_id not in addressees:
        raise ValueError("it left itself out")
    return addressees


def _masked_in(reply: Message) -> np.ndarray:
    return reply.content.array_records[MASKED]["0"].numpy()


def _passed_on(reply: Message) -> dict[str, Any]:
    records = {**reply.content.metric_records, **reply.content.config_records}
    return {key: record for key, record in records.items() if key != PACKET}


def _names_in(records: Mapping[str, Any]) -> set[str]:
    return {f"{key}.{name}" for key, record in records.items() for name in record}


def _delivered(stage: Stage, sent: Mapping[int, Packet]) -> dict[int, Packet]:
    return {
        to: Packet(stage=stage, sealed={node: each.sealed[to] for node, each in sent.items()})
        for to in sent
    }


def _mean_sent(messages: list[Message], form: Packet) -> GlobalArrays:
    """The mean of the devices' W_g, which a strategy may have picked one by one."""
    records = [message.content.array_records[str(model_key(message))] for message in messages]
    counts, distinct = Counter(map(id, records)), {id(r): dict(as_weights(r)) for r in records}
    mean = dict(distinct[id(records[0])])
    if any(shapes_of(other) != shapes_of(mean) for other in distinct.values()):
        raise InputError("Secure aggregation needs the same names and shapes sent to each device.")
    for name in form.names:
        total = sum(counts[key] * weights[name].double() for key, weights in distinct.items())
        wide = torch.promote_types(mean[name].dtype, torch.float32)
        mean[name] = torch.as_tensor(total / len(records), dtype=wide)
    return GlobalArrays(mean, form.names, form.ties)


def _as_arrays(start: GlobalArrays, mean: np.ndarray, sends: Sends | None) -> ArrayRecord:
    like = {name: start.weights[name] for name in start.names}
    pieces = torch.from_numpy(mean).split([tensor.numel() for tensor in like.values()])
    update = {name: piece.view(like[name].shape) for name, piece in zip(like, pieces, strict=True)}
    types = {name: tensor.dtype for name, tensor in like.items()}
    return as_record(start.arrays(update, sends or "weights", types))


def is_flowers_own(strategy: Strategy) -> bool:
    """Flower's strategies take replies for weights. A wrapper counts as what it wraps."""
    if isinstance(inner := getattr(strategy, "strategy", None), Strategy):
        return is_flowers_own(inner)
    method = type(strategy).aggregate_train
    return method.__module__.startswith("flwr.") or method is RoundRobinFedAvg.aggregate_train
