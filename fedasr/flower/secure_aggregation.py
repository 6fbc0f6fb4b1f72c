"""The server's side of the secure sum on the Message API."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, cast

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedasr.defenses.specs import DeviceSpec, device_defenses
from fedasr.errors import InputError
from fedasr.flower.messages import as_record, as_weights, model_key
from fedasr.flower.protection import GlobalArrays, is_for_training, log
from fedasr.flower.secure_sum import MASKED, PACKET, MaskedSum, Packet, Stage, Terms
from fedasr.models.weights import Sends, shapes_of

SUM = "fedasr-sum"
"""The record that marks a reply's arrays as the mean of so many `devices`.

If devices sent records that are no part of the protocol, it names those as `extras`.
"""
_TIMEOUT = 3600.0
"""As in Flower's `Strategy.start`."""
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

        fedasr.SecureAggregation(FedAvg(), spec).start(grid, arrays, num_rounds=200)

    The devices run `secure_mod`. The strategy gets one reply for each device in the sum, all with
    the same mean, and an error for each lost device. Flower's own strategies get the mean as
    weights; an `aggregate_train` of your own gets weights or differences, as the clients return
    them. A round goes on as long as the spec's `cohort` is left, and a majority of the devices that
    began it.

    Args:
        strategy: Any strategy of the Message API.
        spec: The same as the devices'.
    """

    def __init__(self, strategy: Strategy, spec: DeviceSpec) -> None:
        if not isinstance(strategy, Strategy):
            given = type(strategy).__name__
            raise InputError(f"Expected a strategy of flwr.serverapp.strategy, not {given}.")
        self.strategy, self._terms = strategy, Terms.of(device_defenses(spec))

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
        self._grid, self._timeout = grid, timeout
        self._asked = {message.metadata.dst_node_id: message for message in asked}
        self._lost: dict[int, Error] = {}
        self._extras: set[str] = set()

    def begin(self) -> list[Message]:
        self._quorum = self._terms.cohort
        setup = Packet(stage="setup", terms=str(self._terms))
        keys = self._ask(dict.fromkeys(self._asked, setup))
        self._roster = {node: packet.roster[node] for node, packet in keys.items()}
        self._quorum = self._terms.quorum(len(keys))
        self._joined = self._ask(dict.fromkeys(keys, Packet(stage="share", roster=self._roster)))
        return [self._message(*each) for each in _delivered("mask", self._joined).items()]

    def finish(self, replies: Iterable[Message]) -> list[Message]:
        trained = self._hear(self._joined, replies, "mask")
        confirmed = self._confirmed(list(trained))
        summed = self._opened({node: trained[node] for node in confirmed}, confirmed)
        halted = Error(ErrorCode.UNKNOWN, f"too few devices were left for a sum of {self._quorum}")
        if self._asked:
            log.info("The secure sum holds %d of %d devices.", len(summed), len(self._asked))
        return [
            Message(summed[node], reply_to=asked)
            if node in summed
            else Message(self._lost.get(node, halted), reply_to=asked)
            for node, asked in self._asked.items()
        ]

    def send(self, messages: list[Message]) -> Iterable[Message]:
        return self._grid.send_and_receive(messages, timeout=self._timeout) if messages else []

    def _confirmed(self, members: list[int]) -> dict[int, Packet]:
        """If a device is lost meanwhile, the others confirm the list without it."""
        answers = self._ask(dict.fromkeys(members, Packet(stage="confirm", members=members)))
        return answers if list(answers) == members else self._confirmed(list(answers))

    def _opened(
        self, trained: Mapping[int, Message], confirmed: Mapping[int, Packet]
    ) -> dict[int, RecordDict]:
        if not trained:
            return {}
        # A device that is lost from here on stays in the sum: its neighbors answer for it.
        replies = self.send([self._message(*e) for e in _delivered("unmask", confirmed).items()])
        replies = self._noted(replies, "unmask")
        answers = [Packet.read(reply).shares for reply in replies if not reply.has_error()]
        masked = {n: m.content.array_records[MASKED]["0"].numpy() for n, m in trained.items()}
        start = _mean_sent([self._asked[node] for node in trained])
        mean = MaskedSum(self._terms, self._roster, self._joined, masked).mean(answers)
        if mean is None:
            return {}
        first = next(iter(trained))
        are_weights = self._wants_weights or confirmed[first].sends == "weights"
        arrays = _as_arrays(start, mean, "weights" if are_weights else "differences")
        key, count = str(model_key(self._asked[first])), ConfigRecord({"devices": len(trained)})
        if self._extras:
            count["extras"] = sorted(self._extras)
        return {
            node: RecordDict({key: arrays, **reply.content.metric_records, SUM: count})
            for node, reply in trained.items()
        }

    def _ask(self, packets: Mapping[int, Packet]) -> dict[int, Packet]:
        if not packets:
            return {}
        replies = self.send([self._message(*each) for each in packets.items()])
        heard = self._hear(packets, replies, next(iter(packets.values())).stage)
        return {node: Packet.read(reply) for node, reply in heard.items()}

    def _hear(
        self, nodes: Iterable[int], replies: Iterable[Message], stage: Stage
    ) -> dict[int, Message]:
        """The good replies, in the order of `nodes`, or none if they are too few to go on."""
        by_node, heard = {r.metadata.src_node_id: r for r in self._noted(replies, stage)}, {}
        for node in nodes:
            if (reply := by_node.get(node)) is None:
                self._lost[node] = Error(ErrorCode.UNKNOWN, f"no reply came at the stage {stage}")
            elif reply.has_error():
                self._lost[node] = reply.error
            elif PACKET not in reply.content or not Packet.read(reply).sends:
                self._lost[node] = Error(ErrorCode.UNKNOWN, "it does not run fedasr.secure_mod")
            else:
                heard[node] = reply
        return heard if len(heard) >= self._quorum else {}

    def _noted(self, replies: Iterable[Message], stage: Stage) -> list[Message]:
        """The strategy never sees these replies, but `verify` has to learn what else they held."""
        replies = list(replies)
        for reply in replies:
            if reply.has_content():
                passed_on = (MASKED, *reply.content.metric_records) if stage == "mask" else ()
                self._extras |= {*reply.content} - {PACKET, *passed_on}
        return replies

    def _message(self, node: int, packet: Packet) -> Message:
        asked = self._asked[node]
        records = asked.content if packet.stage == "mask" else {}
        content, about = RecordDict({**records, PACKET: packet.as_record()}), asked.metadata
        return Message(content, node, about.message_type, group_id=about.group_id, ttl=about.ttl)


def _delivered(stage: Stage, sent: Mapping[int, Packet]) -> dict[int, Packet]:
    return {
        to: Packet(stage=stage, letters={node: each.letters[to] for node, each in sent.items()})
        for to in sent
    }


def _mean_sent(messages: list[Message]) -> GlobalArrays:
    """The mean of the devices' W_g, which a strategy may have picked one by one."""
    records = [message.content.array_records[str(model_key(message))] for message in messages]
    counts, distinct = Counter(map(id, records)), {id(r): as_weights(r) for r in records}
    first, *others = (GlobalArrays.of(weights) for weights in distinct.values())
    shapes = shapes_of(first.weights)
    if any(other.names != first.names or shapes_of(other.weights) != shapes for other in others):
        raise InputError("A secure sum needs the same names and shapes sent to each device.")
    mean = dict(first.weights)
    for name in first.names:
        total = sum(counts[key] * weights[name].double() for key, weights in distinct.items())
        wide = torch.promote_types(mean[name].dtype, torch.float32)
        mean[name] = torch.as_tensor(total / len(records), dtype=wide)
    return GlobalArrays(mean, first.names, first.twins)


def _as_arrays(start: GlobalArrays, mean: np.ndarray, sends: Sends) -> ArrayRecord:
    like = {name: start.weights[name] for name in start.names}
    pieces = torch.from_numpy(mean).split([tensor.numel() for tensor in like.values()])
    update = {name: piece.view(like[name].shape) for name, piece in zip(like, pieces, strict=True)}
    return as_record(start.arrays(update, sends, {name: t.dtype for name, t in like.items()}))


def is_flowers_own(strategy: Strategy) -> bool:
    """Flower's strategies take replies for weights. A wrapper counts as what it wraps."""
    if isinstance(inner := getattr(strategy, "strategy", None), Strategy):
        return is_flowers_own(inner)
    return type(strategy).aggregate_train.__module__.startswith("flwr.")
