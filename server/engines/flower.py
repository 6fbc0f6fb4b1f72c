"""The `flower` engine: a round's tasks as messages on a Flower grid, a few at a time."""

import os
import time
from collections import deque
from functools import cached_property
from itertools import islice
from logging import WARNING
from tokenize import TokenError
from typing import Any, NamedTuple

from flwr.app import Message, MessageType, RecordDict
from flwr.common import log
from flwr.serverapp import Grid

from fedasr.corpora.reading import NODES
from fedasr.errors import AuditError, InputError, first_line, listing
from fedasr.flower import messages
from fedasr.hardware.machine import Hardware
from fedasr.models.weights import first_not_finite, on_device, reply_fault
from fedasr.options.base import ClientSetup
from fedasr.planning.sources import Inventories, NodeReport, Source
from fedasr.storage.store import Store
from fedasr.training.global_model import GlobalModel, Resident
from fedasr.training.task import Failure, Reply, Task
from server.federation.runtime import NODE_COUNT
from server.federation.uploads import Inbox

_POLL_SECONDS, _CONNECT_SECONDS, _ANSWER_SECONDS = 0.02, 300, 3600
_MOST_IN_FLIGHT = 8


class _Sent(NamedTuple):
    node: int
    task: Task
    model: GlobalModel
    message: Message
    ids: list[str]


class FlowerEngine:
    """This engine streams replies, so its memory does not grow with the number of speakers."""

    def __init__(self, setup: ClientSetup, grid: Grid) -> None:
        self._grid, self._workers = grid, setup.workers
        self._is_deployed = setup.corpora[0] == NODES
        self._served: deque[str] = deque(maxlen=2)
        """The hashes of the weights that were sent last."""

    def source(self, store: Store) -> Source:
        if not self._is_deployed:
            return Source(store)
        return Inventories([r.inventory for r in self._reports.values() if r.inventory])

    def hardware(self) -> Hardware:
        kinds = {report.hardware for report in self._reports.values()}
        if len(kinds) > 1:
            found = listing(sorted(f"{kind.device} in {kind.precision}" for kind in kinds))
            raise InputError(f"The nodes train differently: {found}. Set device and precision.")
        return kinds.pop()

    def run(self, inbox: Inbox) -> None:
        resident = Resident(self.hardware().nearest().device)
        pushes = (self._push(self._node_for(i, t), t, m) for i, (t, m) in enumerate(inbox.tasks))
        in_flight = deque(islice(pushes, len(self._reports)))
        while in_flight:
            sent = in_flight.popleft()
            reply = self._pull(sent)
            if reply and reply.has_error() and reply.error.reason == messages.NEEDS_WEIGHTS:
                reply = self._pull(self._push(sent.node, sent.task, sent.model, again=True))
            # The next device starts before this reply is read.
            in_flight.extend(islice(pushes, 1))
            _deliver(_opened(reply, sent, resident.device), sent, inbox, resident)
            if reply and reply.has_content():
                _release(reply)

    def _push(self, node: int, task: Task, model: GlobalModel, again: bool = False) -> _Sent:
        """W_g goes with the first message, and after that only to a process that asks for it."""
        assignment = messages.Assignment.of(task, model.hash)
        content = RecordDict({messages.NOTE: messages.note(assignment)})
        # A deployed SuperNode starts a new process for each message.
        if again or model.hash not in self._served or self._is_deployed:
            content[messages.ARRAYS] = messages.as_shared_record(model.weights)
        if model.hash not in self._served:
            self._served.append(model.hash)
        message = Message(content, node, MessageType.TRAIN)
        return _Sent(node, task, model, message, list(self._grid.push_messages([message])))

    def _pull(self, sent: _Sent) -> Message | None:
        start = time.monotonic()
        while sent.ids and time.monotonic() - start < _ANSWER_SECONDS:
            if replies := list(self._grid.pull_messages(sent.ids)):
                _release(sent.message)
                return replies[0]
            time.sleep(_POLL_SECONDS)
        return None

    def _node_for(self, position: int, task: Task) -> int:
        any_node = list(self._reports)[position % len(self._reports)]
        return self._holders.get(task.utterances[0], any_node)

    @cached_property
    def _holders(self) -> dict[str, int]:
        held = {node: r.inventory.measured for node, r in self._reports.items() if r.inventory}
        return {utterance.handle: node for node in held for utterance, _ in held[node]}

    @cached_property
    def _reports(self) -> dict[int, NodeReport]:
        nodes = self._connected()
        queries = [Message(RecordDict(), node, MessageType.QUERY) for node in nodes]
        replies = list(self._grid.send_and_receive(queries, timeout=_ANSWER_SECONDS))
        if reasons := [reply.error.reason for reply in replies if reply.has_error()]:
            raise AuditError(f"A node could not start: {reasons[0]}")
        if len(replies) < len(nodes):
            raise AuditError(f"Only {len(replies)} of {len(nodes)} nodes answered.")
        return {r.metadata.src_node_id: messages.read_note(r, NodeReport) for r in replies}

    def _connected(self) -> list[int]:
        workers, deployed = self._workers, self._is_deployed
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


def _deliver(outcome: list[Reply] | Failure, sent: _Sent, inbox: Inbox, resident: Resident) -> None:
    if isinstance(outcome, Failure):
        for key in sent.task.defenses:
            inbox.fail(key, outcome)
    else:
        for update in outcome:
            inbox.receive(update, resident(sent.model.weights))


def _opened(reply: Message | None, sent: _Sent, device: str) -> list[Reply] | Failure:
    if reply is None:
        return Failure("protocol", "its node did not answer")
    if reply.has_error():
        return messages.failure_in(reply)
    records = reply.content.array_records
    if set(records) != set(sent.task.defenses):
        return Failure("protocol", "the reply does not hold the updates that were asked for")
    try:
        updates = {key: on_device(messages.as_views(each), device) for key, each in records.items()}
    except (ValueError, TypeError, SyntaxError, TokenError) as error:
        cause = f"the reply holds something other than weights: {first_line(error)}"
        return Failure("protocol", cause)
    for weights in updates.values():
        if fault := reply_fault(weights, sent.model.weights, sent.model.trained):
            return Failure("not-finite" if first_not_finite(weights) else "protocol", fault)
    metrics: Any = reply.content.metric_records[messages.METRICS]
    examples, loss = metrics[messages.EXAMPLES], metrics[messages.LOSS]
    return [Reply(key, weights, examples, loss) for key, weights in updates.items()]


def _release(message: Message) -> None:
    """Flower's threads hold on to their last message, and with it to a whole model."""
    for record in message.content.array_records.values():
        record.clear()
