"""The `local` engine: the same client and adversary code, in this process and without Flower."""

from collections.abc import Iterator
from functools import cached_property

from clients.client import SimulatedClient
from fedasr.config import AuditConfig
from fedasr.corpora.reading import read_corpora
from fedasr.errors import UnusableUtterance
from fedasr.models.weights import RunningMean, Weights, first_not_finite, on_device
from fedasr.training.hardware import Hardware, detect_hardware
from fedasr.training.task import Reply, Task, failure_reason
from server.inbox import Inbox


class LocalEngine:
    def __init__(self, config: AuditConfig) -> None:
        self._config = config

    def hardware(self) -> Hardware:
        return detect_hardware(self._config.precision, self._config.device)

    def run(self, inbox: Inbox) -> Weights | None:
        client, device = self._client, self.hardware().device
        before = on_device(inbox.model.weights, device)
        mean = RunningMean(before)
        for task in inbox.tasks:
            for reply in _replies(client, task, before, inbox):
                inbox.receive(reply, before)
                if reply.key in inbox.averaged:
                    mean.add(reply.weights, reply.examples)
        return on_device(mean.finish(), "cpu") or None

    @cached_property
    def _client(self) -> SimulatedClient:
        return SimulatedClient(
            self._config, read_corpora(self._config.corpora, self._config.columns)
        )


def _replies(client: SimulatedClient, task: Task, before: Weights, inbox: Inbox) -> Iterator[Reply]:
    """A generator, so that only the client's own errors count as its failure."""
    due = list(task.defenses)
    try:
        for reply in client.run(task, before):
            if first_not_finite(reply.weights):
                raise UnusableUtterance("the update is not finite")
            due.remove(reply.key)
            yield reply
    except Exception as error:
        for key in due:
            inbox.fail(key, failure_reason(error))
