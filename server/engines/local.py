"""The `local` engine: the same client and adversary code, in this process and without Flower."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property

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
from server.federation.uploads import Inbox

_Outcome = tuple[str, Reply | Failure, Weights]
"""A reply's key, the reply or why there is none, and the weights that the device was sent."""


class LocalEngine:
    def __init__(self, setup: ClientSetup, speech: Iterable[Utterance] | None = None) -> None:
        """`speech` takes the place of the setup's corpora."""
        self._setup, self._speech = setup, speech

    def source(self, store: Store) -> Source:
        return Source(store)

    def hardware(self) -> Hardware:
        return detect_hardware(self._setup.precision, self._setup.device)

    def run(self, inbox: Inbox) -> None:
        device = self.hardware().device
        replies = _replies(self._client, inbox.tasks, Resident(device))
        # A CPU's cores are all busy as it is. A user's attack may draw from the client's generator.
        if device == "cuda" and all(f.is_built_in for f in inbox.wanted.featurizers.values()):
            replies = _one_ahead(replies)
        for key, reply, sent in replies:
            if isinstance(reply, Failure):
                inbox.fail(key, reply)
            else:
                inbox.receive(reply, sent)

    @cached_property
    def _client(self) -> SimulatedClient:
        setup = self._setup
        return SimulatedClient(setup, self._speech or read_corpora(setup.corpora, setup.columns))


def _replies(
    client: SimulatedClient, tasks: Iterable[tuple[Task, GlobalModel]], resident: Resident
) -> Iterator[_Outcome]:
    """A generator, so that only the client's own errors count as its failure."""
    for task, model in tasks:
        due, sent = list(task.defenses), resident(model.weights)
        try:
            for reply in client.run(task, sent):
                if first_not_finite(reply.weights):
                    raise NotFinite
                due.remove(reply.key)
                yield reply.key, reply, sent
        except Exception as error:
            yield from ((key, Failure.of(error), sent) for key in due)


def _one_ahead(replies: Iterator[_Outcome]) -> Iterator[_Outcome]:
    """The client makes the next reply on its GPU while the caller reads this one."""
    gpu = torch.cuda.current_device()

    def next_reply() -> _Outcome | None:
        with torch.cuda.device(gpu):
            for key, reply, sent in replies:
                if isinstance(reply, Reply):
                    # The network's own weights, which the next task overwrites.
                    reply = replace(reply, weights={n: t.clone() for n, t in reply.weights.items()})
                return key, reply, sent
        return None

    with ThreadPoolExecutor(1) as client:
        coming = client.submit(next_reply)
        while (reply := coming.result()) is not None:
            coming = client.submit(next_reply)
            yield reply
