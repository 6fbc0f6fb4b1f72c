"""The `local` engine: the same client and adversary code, in this process and without Flower."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from clients.client import SimulatedClient
from fedasr.corpora.reading import read_corpora
from fedasr.errors import UnusableUtterance
from fedasr.hardware.machine import Hardware, detect_hardware
from fedasr.models.weights import RunningMean, Weights, first_not_finite, on_device
from fedasr.options.audit import AuditConfig
from fedasr.training.task import Reply, Task, failure_reason
from server.inbox import Inbox


@dataclass(frozen=True)
class _Failure:
    key: str
    reason: str


class LocalEngine:
    def __init__(self, config: AuditConfig) -> None:
        self._config = config

    def hardware(self) -> Hardware:
        return detect_hardware(self._config.precision, self._config.device)

    def run(self, inbox: Inbox) -> Weights | None:
        device = self.hardware().device
        before = on_device(inbox.model.weights, device)
        mean, replies = RunningMean(before), _replies(self._client, inbox.tasks, before)
        # A CPU's cores are all busy as it is. A user's attack may draw from the client's generator.
        if device == "cuda" and inbox.has_only_built_in_attacks:
            replies = _one_ahead(replies)
        for reply in replies:
            if isinstance(reply, _Failure):
                inbox.fail(reply.key, reply.reason)
                continue
            inbox.receive(reply, before)
            if reply.key in inbox.averaged:
                mean.add(reply.weights, reply.examples)
        return on_device(mean.finish(), "cpu") or None

    @cached_property
    def _client(self) -> SimulatedClient:
        return SimulatedClient(
            self._config, read_corpora(self._config.corpora, self._config.columns)
        )


def _replies(
    client: SimulatedClient, tasks: Iterable[Task], before: Weights
) -> Iterator[Reply | _Failure]:
    """A generator, so that only the client's own errors count as its failure."""
    for task in tasks:
        due = list(task.defenses)
        try:
            for reply in client.run(task, before):
                if first_not_finite(reply.weights):
                    raise UnusableUtterance("the update is not finite")
                due.remove(reply.key)
                yield reply
        except Exception as error:
            yield from (_Failure(key, failure_reason(error)) for key in due)


def _one_ahead(replies: Iterator[Reply | _Failure]) -> Iterator[Reply | _Failure]:
    """The client makes the next reply on its GPU while the caller reads this one."""
    gpu = torch.cuda.current_device()

    def next_reply() -> Reply | _Failure | None:
        with torch.cuda.device(gpu):
            reply = next(replies, None)
            if not isinstance(reply, Reply):
                return reply
            # The network's own weights, which the next task overwrites.
            return replace(reply, weights={n: t.clone() for n, t in reply.weights.items()})

    with ThreadPoolExecutor(1) as client:
        coming = client.submit(next_reply)
        while (reply := coming.result()) is not None:
            coming = client.submit(next_reply)
            yield reply
