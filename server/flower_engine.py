"""An audit's rounds on a Flower grid, with the adversary wrapped around the strategy."""

import os
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from logging import WARNING
from typing import cast

from flwr.app import ArrayRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from attacks.live.wiretap import Wiretap
from fedasr.corpora.reading import NODES
from fedasr.errors import AuditError, InputError, first_line, listing
from fedasr.flower import messages
from fedasr.hardware.machine import Hardware
from fedasr.models.weights import LazyWeights, RunningMean, Weights, on_device, reply_fault
from fedasr.options.audit import AuditConfig
from fedasr.planning.sources import Files, Inventories, NodeReport, Source
from fedasr.training.global_model import GlobalModel
from fedasr.training.task import Reply, Task
from server.inbox import Inbox
from server.status import NODE_COUNT

_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class _Sent:
    node: int
    task: Task
    message: Message
    ids: list[str]


class MessageWindow:
    """Keeps so many tasks under way, and hands on their replies in the order of the tasks."""

    def __init__(
        self, grid: Grid, model: GlobalModel, size: int, nodes_remember: bool, device: str
    ) -> None:
        self._grid, self._model, self._size, self._device = grid, model, size, device
        self._nodes_remember, self._served = nodes_remember, False
        self._weights: dict[str, Weights] = {}
        self.losses: dict[str, float] = {}
        """Taken off the replies, as the adversary may not see them. They serve a baseline."""

    def replies(
        self, orders: Iterator[tuple[int, Task]], fail: Callable[[str, str], None], timeout: float
    ) -> Iterator[Message]:
        """Each task goes to its node. `fail` gets the key and the reason of what does not come."""
        in_flight = deque(self._push(*order) for order in islice(orders, self._size))
        while in_flight:
            sent = in_flight.popleft()
            reply = self._pull(sent, timeout)
            if reply and reply.has_error() and reply.error.reason == messages.NEEDS_WEIGHTS:
                reply = self._pull(self._push(sent.node, sent.task, with_weights=True), timeout)
            # The next client starts before this reply is read.
            in_flight.extend(self._push(*order) for order in islice(orders, 1))
            fault = self._open(sent.task, reply) if reply else "its node did not answer"
            if fault:
                for key in sent.task.defenses:
                    fail(key, fault)
            elif reply:
                loss = cast(
                    float, reply.content.metric_records[messages.METRICS].pop(messages.LOSS)
                )
                self.losses |= dict.fromkeys(sent.task.defenses, loss)
                yield reply
                _release(reply)
            self._weights = {}

    def weights(self, key: str) -> Weights:
        """An update of the current reply. It goes to the device once, for all who read it."""
        return self._weights[key]

    def _push(self, node: int, task: Task, with_weights: bool = False) -> _Sent:
        """W_g goes with the first message, and after that only to a process that asks for it."""
        content = RecordDict(
            {messages.NOTE: messages.note(messages.Assignment(task, self._model.hash))}
        )
        if with_weights or not (self._served and self._nodes_remember):
            content[messages.ARRAYS] = messages.as_shared_record(self._model.weights)
        self._served = True
        message = Message(content, node, MessageType.TRAIN)
        return _Sent(node, task, message, list(self._grid.push_messages([message])))

    def _pull(self, sent: _Sent, timeout: float) -> Message | None:
        start = time.monotonic()
        while sent.ids and time.monotonic() - start < timeout:
            if replies := list(self._grid.pull_messages(sent.ids)):
                _release(sent.message)
                return replies[0]
            time.sleep(_POLL_SECONDS)
        return None

    def _open(self, task: Task, reply: Message) -> str | None:
        """Returns why the reply cannot be used, if that is so."""
        if reply.has_error():
            return " ".join((reply.error.reason or "").split())[:300] or "its node gave no reason"
        records, model = reply.content.array_records, self._model
        if set(records) != set(task.defenses):
            return "the reply does not hold the updates that were asked for"
        try:
            views = {key: messages.as_views(record) for key, record in records.items()}
        except (ValueError, TypeError) as error:
            return f"the reply holds something other than weights: {first_line(error)}"
        self._weights = {key: on_device(each, self._device) for key, each in views.items()}
        faults = (reply_fault(w, model.weights, model.trained) for w in self._weights.values())
        return next(filter(None, faults), None)


def _release(message: Message) -> None:
    """Flower's threads hold on to their last message, and with it to a whole model."""
    for record in message.content.array_records.values():
        record.clear()


_CONNECT_SECONDS, _ANSWER_SECONDS = 300, 3600
_MOST_IN_FLIGHT = 8


class StreamingFedAvg(FedAvg):
    """FedAvg whose memory does not grow with the number of speakers."""

    def __init__(
        self, start: Weights, averaged: Collection[str], weights_of: Callable[[str], Weights]
    ) -> None:
        super().__init__()
        self._start, self._averaged, self._weights_of = start, averaged, weights_of

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        mean = RunningMean(self._start)
        for reply in replies:
            for key in reply.content.array_records:
                if key in self._averaged:
                    mean.add(self._weights_of(key), _examples(reply))
        aggregate = mean.finish()
        return messages.as_record(LazyWeights(aggregate, aggregate.pop)) or None, None


class FlowerEngine:
    def __init__(self, config: AuditConfig, grid: Grid) -> None:
        self._config, self._grid = config, grid

    def source(self) -> Source:
        if self._config.corpus != NODES:
            return Files()
        return Inventories([r.inventory for r in self._reports.values() if r.inventory])

    def hardware(self) -> Hardware:
        kinds = {report.hardware for report in self._reports.values()}
        if len(kinds) > 1:
            found = listing(sorted(f"{kind.device} in {kind.precision}" for kind in kinds))
            raise InputError(f"The nodes train differently: {found}. Set device and precision.")
        return kinds.pop()

    def run(self, inbox: Inbox) -> Weights | None:
        # A deployed SuperNode starts a new process for each message.
        nodes_remember = self._config.corpus != NODES
        device = self.hardware().nearest().device
        before = on_device(inbox.model.weights, device)
        window = MessageWindow(self._grid, inbox.model, len(self._reports), nodes_remember, device)

        def hear(message: Message) -> None:
            for key in message.content.array_records:
                reply = Reply(key, window.weights(key), _examples(message), window.losses.pop(key))
                inbox.receive(reply, before)

        strategy = Wiretap(StreamingFedAvg(before, inbox.averaged, window.weights), hear)
        orders = ((self._node_for(i, task), task) for i, task in enumerate(inbox.tasks))
        replies = window.replies(orders, inbox.fail, _ANSWER_SECONDS)
        arrays, _ = strategy.aggregate_train(inbox.tasks[0].round, replies)
        return messages.as_weights(arrays) if arrays else None

    def _node_for(self, position: int, task: Task) -> int:
        nodes = list(self._reports)
        for node, report in self._reports.items():
            if report.inventory and task.utterances[0] in report.inventory.measured:
                return node
        return nodes[position % len(nodes)]

    @cached_property
    def _reports(self) -> dict[int, NodeReport]:
        """From the nodes that take part."""
        nodes = self._connected()
        queries = [Message(RecordDict(), node, MessageType.QUERY) for node in nodes]
        replies = list(self._grid.send_and_receive(queries, timeout=_ANSWER_SECONDS))
        if reasons := [reply.error.reason for reply in replies if reply.has_error()]:
            raise AuditError(f"A node could not start: {reasons[0]}")
        if len(replies) < len(nodes):
            raise AuditError(f"Only {len(replies)} of {len(nodes)} nodes answered.")
        return {r.metadata.src_node_id: messages.read_note(r, NodeReport) for r in replies}

    def _connected(self) -> list[int]:
        workers, deployed = self._config.workers, self._config.corpus == NODES
        launched = int(os.environ.get(NODE_COUNT, 0))
        needed = (workers or 1) if deployed else launched or 1
        deadline = time.monotonic() + _CONNECT_SECONDS
        while len(list(self._grid.get_node_ids())) < needed:
            if time.monotonic() > deadline:
                raise AuditError(f"Fewer than {needed} nodes connected in {_CONNECT_SECONDS} s.")
            time.sleep(0.1)
        if not launched:
            # Nodes register one after the other.
            time.sleep(0.3)
        nodes = sorted(self._grid.get_node_ids())
        most = len(nodes) if deployed else launched or (workers + 1 if workers else _MOST_IN_FLIGHT)
        if most < len(nodes):
            log(WARNING, "Using %d of %d nodes. Set workers for more.", most, len(nodes))
        return nodes[:most]


def _examples(reply: Message) -> int:
    return cast(int, reply.content.metric_records[messages.METRICS][messages.EXAMPLES])
