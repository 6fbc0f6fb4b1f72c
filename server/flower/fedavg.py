"""FedAvg whose memory does not grow with the number of speakers."""

from collections.abc import Callable, Iterable, Iterator
from logging import INFO

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedasr.flower import protocol
from fedasr.flower.records import as_record, as_weights
from fedasr.models.weights import LazyWeights, RunningMean
from fedasr.training.task import Task
from server.jobs import Job


class StreamingFedAvg(Strategy):
    """Makes each message when it is asked for, and drops each reply once it is added.

    A message names W_g by its hash. The grid attaches the arrays where a node needs them.
    """

    def __init__(self, job: Job, node_for: Callable[[int, Task], int]) -> None:
        self._job, self._node_for = job, node_for

    def summary(self) -> None:
        log(INFO, "\t└──> FedAvg over %d updates", len(self._job.tasks))

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterator[Message]:
        for position, task in enumerate(self._job.tasks):
            assignment = protocol.note(protocol.Assignment(task, self._job.model.hash))
            content = RecordDict({protocol.NOTE: assignment})
            yield Message(content, self._node_for(position, task), MessageType.TRAIN)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        mean = RunningMean(self._job.model.weights)
        for reply in replies:
            examples = reply.content.metric_records[protocol.METRICS][protocol.EXAMPLES]
            weights = as_weights(reply.content.array_records[protocol.ARRAYS])
            mean.add(weights, float(examples))  # type: ignore[arg-type]
            del reply, weights
        aggregate = mean.finish()
        return as_record(LazyWeights(aggregate, aggregate.pop)) or None, None

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        return None
