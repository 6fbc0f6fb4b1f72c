"""An audit's rounds on a Flower grid, with the adversary wrapped around the strategy."""

import time
from collections.abc import Callable
from functools import cached_property, partial
from typing import cast

from flwr.app import ArrayRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from attacks.wiretap import Wiretap
from fedasr.config import AuditConfig
from fedasr.corpora.catalog import NODES
from fedasr.errors import AuditError, InputError, listing
from fedasr.flower import protocol
from fedasr.flower.records import as_weights
from fedasr.models.weights import Weights
from fedasr.planning.sources import Files, Inventories, Source
from fedasr.training.hardware import Hardware
from fedasr.training.task import Task
from server.flower.fedavg import StreamingFedAvg
from server.flower.window import Window
from server.jobs import Job

_CONNECT_SECONDS, _ANSWER_SECONDS = 300, 3600
_MOST_IN_FLIGHT = 8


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

    def run(self, job: Job) -> Weights | None:
        # A deployed SuperNode starts a new process for each message.
        nodes_remember = self._config.corpus != NODES
        window = Window(self._grid, job, len(self._reports), nodes_remember)
        identify = partial(protocol.read_note, shape=str)
        strategy = Wiretap(StreamingFedAvg(job, self._node_for), _Featurizing(job), identify)
        result = strategy.start(
            cast(Grid, window), ArrayRecord(), num_rounds=1, timeout=_ANSWER_SECONDS
        )
        return as_weights(result.arrays) or None

    def _node_for(self, position: int, task: Task) -> int:
        nodes = list(self._reports)
        for node, report in self._reports.items():
            if report.inventory and task.members[0][0] in report.inventory.measured:
                return node
        return nodes[position % len(nodes)]

    @cached_property
    def _reports(self) -> dict[int, protocol.NodeReport]:
        """From the nodes that take part."""
        nodes = self._connected()
        queries = [Message(RecordDict(), node, MessageType.QUERY) for node in nodes]
        replies = list(self._grid.send_and_receive(queries, timeout=_ANSWER_SECONDS))
        if reasons := [reply.error.reason for reply in replies if reply.has_error()]:
            raise AuditError(f"A node could not start: {reasons[0]}")
        if len(replies) < len(nodes):
            raise AuditError(f"Only {len(replies)} of {len(nodes)} nodes answered.")
        return {r.metadata.src_node_id: protocol.read_note(r, protocol.NodeReport) for r in replies}

    def _connected(self) -> list[int]:
        workers, deployed = self._config.workers, self._config.corpus == NODES
        needed, deadline = (workers or 1) if deployed else 1, time.monotonic() + _CONNECT_SECONDS
        while len(list(self._grid.get_node_ids())) < needed:
            if time.monotonic() > deadline:
                raise AuditError(f"Fewer than {needed} nodes connected in {_CONNECT_SECONDS} s.")
            time.sleep(0.1)
        # Nodes register one after the other.
        time.sleep(0.3)
        nodes = sorted(self._grid.get_node_ids())
        return nodes if deployed else nodes[: workers + 1 if workers else _MOST_IN_FLIGHT]


class _Featurizing:
    """The adversary's listener in a simulation: features go to the store, under opaque ids."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def begin_round(self, number: int, before: Weights) -> None:
        """The job holds W_g already, as tensors."""

    def hear(self, identify: Callable[[], object], after: Weights | None) -> None:
        self._job.observe(str(identify()), self._job.model.weights, after or {})

    def end_round(self) -> None:
        """Each update was stored as it came."""
