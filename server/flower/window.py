"""A grid that keeps a few messages in flight, and yields their replies in the plan's order."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from flwr.app import Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid

from fedasr.flower import protocol
from fedasr.flower.records import as_shared_record, weights_in
from fedasr.models.weights import reply_fault
from server.jobs import Job

_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class _Sent:
    message: Message
    ids: list[str]


class Window:
    """Also keeps the job's books, and takes off each reply what no attack may see: the loss."""

    def __init__(self, grid: Grid, job: Job, size: int, nodes_remember: bool) -> None:
        self._grid, self._job, self._size, self._nodes_remember = grid, job, size, nodes_remember
        self._served = False

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterator[Message]:
        waiting = iter(messages)
        in_flight = deque(map(self._push, islice(waiting, self._size)))
        while in_flight:
            sent = in_flight.popleft()
            reply = self._pull(sent, timeout)
            if reply and reply.has_error() and reply.error.reason == protocol.NEEDS_WEIGHTS:
                reply = self._pull(self._push(sent.message, with_weights=True), timeout)
            id_ = protocol.read_note(sent.message, protocol.Assignment).task.id
            if reply := self._vetted(id_, reply):
                yield reply
                _release(reply)
            in_flight.extend(map(self._push, islice(waiting, 1)))

    def _push(self, message: Message, with_weights: bool = False) -> _Sent:
        """W_g goes with the first message, and after that only to a process that asks for it."""
        content = RecordDict({protocol.NOTE: message.content[protocol.NOTE]})
        if with_weights or not (self._served and self._nodes_remember):
            content[protocol.ARRAYS] = as_shared_record(self._job.model.weights)
        self._served = True
        fresh = Message(content, message.metadata.dst_node_id, MessageType.TRAIN)
        return _Sent(fresh, list(self._grid.push_messages([fresh])))

    def _pull(self, sent: _Sent, timeout: float | None) -> Message | None:
        start = time.monotonic()
        while sent.ids and (timeout is None or time.monotonic() - start < timeout):
            if replies := list(self._grid.pull_messages(sent.ids)):
                _release(sent.message)
                return replies[0]
            time.sleep(_POLL_SECONDS)
        return None

    def _vetted(self, id_: str, reply: Message | None) -> Message | None:
        model = self._job.model
        if reply is None or reply.has_error():
            reason = (reply and reply.error.reason) or "its node did not answer"
            self._job.fail(id_, " ".join(reason.split())[:300])
        elif fault := reply_fault(weights_in(reply) or {}, model.weights, model.trained):
            self._job.fail(id_, fault)
        else:
            metrics = reply.content.metric_records[protocol.METRICS]
            self._job.losses[id_] = float(metrics["loss"])  # type: ignore[arg-type]
            reply.content[protocol.METRICS] = MetricRecord(
                {protocol.EXAMPLES: metrics[protocol.EXAMPLES]}
            )
            reply.content[protocol.NOTE] = protocol.note(id_)
            return reply
        return None


def _release(message: Message) -> None:
    """Flower's threads hold on to their last message, and with it to a whole model."""
    for record in message.content.array_records.values():
        record.clear()
