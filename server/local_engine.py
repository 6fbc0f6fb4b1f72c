"""The `local` engine: the same client and adversary code, in this process and without Flower."""

from collections.abc import Iterator
from functools import cached_property

from clients.client import SimulatedClient
from fedasr.config import AuditConfig
from fedasr.corpora.reading import read_corpora
from fedasr.errors import UnusableUtterance
from fedasr.models.weights import RunningMean, Weights, all_finite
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
        before = {name: tensor.to(device) for name, tensor in inbox.model.weights.items()}
        mean = RunningMean(before)
        for task in inbox.tasks:
            for reply in _replies(client, task, before, inbox):
                inbox.receive(reply, before)
                if reply.key in inbox.averaged:
                    mean.add(reply.weights, reply.examples)
        return {name: tensor.cpu() for name, tensor in mean.finish().items()} or None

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
            if not all_finite(reply.weights.values()):
                raise UnusableUtterance("the update is not finite")
            due.remove(reply.key)
            yield reply
    except Exception as error:
        for key in due:
            inbox.fail(key, failure_reason(error))
