"""The `local` engine: the same client and adversary code, in this process and without Flower."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch

from clients.client import SimulatedClient
from fedasr.corpora.reading import read_corpora
from fedasr.corpora.utterances import Utterance
from fedasr.errors import NotFinite
from fedasr.hardware.machine import Hardware, detect_hardware
from fedasr.models.weights import Weights, first_not_finite
from fedasr.options.base import ClientSetup
from fedasr.planning.sources import Source
from fedasr.storage.store import Store
from fedasr.training.global_model import GlobalModel, Resident
from fedasr.training.task import Failure, Reply, Task
from server.federation.inbox import Inbox


class _Failed(NamedTuple):
    key: str
    failure: Failure


_Outcome = tuple[Reply, Weights] | _Failed
"""A reply comes with the weights that it was trained from."""


class LocalEngine:
    def __init__(self, setup: ClientSetup, speech: Iterable[Utterance] | None = None) -> None:
        """`speech` takes the place of the setup's corpora."""
        self._setup, self._speech = setup, speech

    def source(self, store: Store) -> Source:
        return Source(store)

    def hardware(self) -> Hardware:
        return detect_hardware(self._setup.compute.precision, self._setup.compute.device)

    def run(self, inbox: Inbox) -> None:
        device = self.hardware().device
        replies = _replies(self._client, inbox.tasks, Resident(device))
        # A CPU's cores are all busy as it is. A user's attack may draw from the client's generator.
        if device == "cuda" and all(f.is_built_in for f in inbox.wanted.featurizers.values()):
            replies = _one_ahead(replies)
        for reply in replies:
            if isinstance(reply, _Failed):
                inbox.fail(reply.key, reply.failure)
            else:
                inbox.receive(*reply)

    @cached_property
    def _client(self) -> SimulatedClient:
        setup = self._setup
        return SimulatedClient(setup, self._speech or read_corpora(setup.corpora, setup.columns))


def _replies(
    client: SimulatedClient, tasks: Iterable[tuple[Task, GlobalModel]], resident: Resident
) -> Iterator[_Outcome]:
    """A generator, so that only the client's own errors count as its failure."""
    for task, model in tasks:
        due, sent = list(task.defenses), resident(model)
        try:
            for reply in client.run(task, sent):
                if first_not_finite(reply.weights):
                    raise NotFinite
                due.remove(reply.key)
                yield reply, sent
        except Exception as error:
            yield from (_Failed(key, Failure.of(error)) for key in due)


def _one_ahead(replies: Iterator[_Outcome]) -> Iterator[_Outcome]:
    """The client makes the next reply on its GPU while the caller reads this one."""
    gpu = torch.cuda.current_device()

    def next_reply() -> _Outcome | None:
        with torch.cuda.device(gpu):
            outcome = next(replies, None)
            if outcome is None or isinstance(outcome, _Failed):
                return outcome
            # The network's own weights, which the next task overwrites.
            reply, sent = outcome
            return replace(reply, weights={n: t.clone() for n, t in reply.weights.items()}), sent

    with ThreadPoolExecutor(1) as client:
        coming = client.submit(next_reply)
        while (reply := coming.result()) is not None:
            coming = client.submit(next_reply)
            yield reply
