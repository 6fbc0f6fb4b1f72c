"""Running the federation until the store has every update that an audit needs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, cycle

from attacks.catalog import AttackSuite
from attacks.fitting import Observations, Rows
from fedasr.errors import AuditError
from fedasr.hardware.machine import Hardware
from fedasr.models.weights import Weights
from fedasr.progress import Progress, staged
from fedasr.results.findings import ADAPTIVE, NOISE_FREE, Run
from fedasr.storage.store import Store
from server.capacity import check_disk, check_memory
from server.inbox import TRAINING, Engine, Inbox
from server.local_engine import LocalEngine
from server.preparation import Audit
from server.schedule import Schedule, Upload, Uploads, in_key_order, schedule_round

Keys = dict[int, str]
"""The store's key for each sample."""


@dataclass
class Received:
    """What reached the server over all rounds, by key."""

    hardware: Hardware
    weights_hash: str
    targets: list[Keys] = field(default_factory=list)
    shadows: dict[str, list[list[Keys]]] = field(default_factory=lambda: defaultdict(list))
    """By kind, then by round, then by channel."""
    failures: dict[int, str] = field(default_factory=dict)
    """Reasons, by sample."""
    run: Run = field(default_factory=Run)

    @property
    def clearest(self) -> Keys:
        """Single updates of the first round, with as little noise as there is."""
        if NOISE_FREE in self.shadows:
            return self.shadows[NOISE_FREE][0][0]
        return self.shadows[ADAPTIVE][0][0] | self.targets[0]

    def observations(self) -> dict[str, list[Observations]]:
        """For each kind of shadows, round by round. Stale ones serve for every round."""

        def rows(keys: Keys) -> Rows:
            return [row for row in keys.items() if row[0] not in self.failures]

        return {
            kind: [
                Observations(rows(targets), list(map(rows, shadows)), kind == ADAPTIVE)
                for targets, shadows in zip(self.targets, cycle(by_round))
            ]
            for kind, by_round in self.shadows.items()
        }


def run_rounds(audit: Audit, engine: Engine, progress: Progress) -> Received:
    check_memory(audit)
    model = audit.global_model()
    received = Received(engine.hardware(), model.hash)
    for number in range(1, audit.config.rounds + 1):
        schedule = schedule_round(audit, model, received.hardware, number)
        is_last = number == audit.config.rounds
        report = staged(progress, f"round {number}") if audit.config.rounds > 1 else progress
        aggregate, failures = _run_round(audit, schedule, number, engine, report, received.run)
        received.targets.append(_keys(schedule.targets))
        for kind, by_channel in schedule.shadows.items():
            received.shadows[kind].append(list(map(_keys, by_channel)))
        for side in chain([schedule.targets], *schedule.shadows.values()):
            received.failures |= {s: failures[u.key] for s, u in side.items() if u.key in failures}
        if is_last:
            received.run.aggregate_hash = model.hash_after(aggregate) if aggregate else None
        elif aggregate:
            model = model.moved_to(aggregate)
        else:
            raise AuditError(f"Every client failed. The first: {next(iter(failures.values()))}.")
    return received


def is_stored(audit: Audit, hardware: Hardware) -> bool:
    """Whether the audit needs no client, and so no federation."""
    model = audit.global_model()
    for number in range(1, audit.config.rounds + 1):
        schedule = schedule_round(audit, model, hardware, number)
        if any(missing(uploads, audit.attacks) for _, uploads in schedule.by_model):
            return False
        if number < audit.config.rounds:
            if (aggregate := Store().aggregate(schedule.aggregate_key)) is None:
                return False
            model = model.moved_to(aggregate)
    return True


def train_together(audits: Sequence[Audit], progress: Progress) -> None:
    """Store the first rounds of audits that can share a training, in this process.

    A client that fails here is tried again, and reported, by its own audit.
    """
    groups = defaultdict(list)
    for audit in audits:
        check_memory(audit)
        groups[audit.config.model, audit.channel.on("audio", "model")].append(audit)
    for group in groups.values():
        engine, model, due = LocalEngine(group[0].config), group[0].global_model(), []
        for audit in group:
            _, uploads = schedule_round(audit, model, engine.hardware(), 1).by_model[0]
            due += missing(uploads, audit.attacks)
        # Each audit has cohorts of its own, and all their sums would be open at once.
        if due := [upload for upload in due if len(upload.samples) == 1]:
            featurizers = {id_: f for audit in group for id_, f in audit.featurizers.items()}
            check_disk(len(in_key_order(due)), featurizers, model.layout)
            engine.run(Inbox(model, due, featurizers, progress))


def missing(uploads: Iterable[Upload], attacks: AttackSuite) -> list[Upload]:
    store = Store()
    return [u for u in in_key_order(uploads) if not store.has(u.key, attacks.featurizers)]


def _run_round(
    audit: Audit, schedule: Schedule, number: int, engine: Engine, progress: Progress, counts: Run
) -> tuple[Weights | None, dict[str, str]]:
    """The FedAvg, and the failures by key. A round that the next one builds on is checkpointed."""
    rounds_left, is_last = audit.config.rounds - number + 1, number == audit.config.rounds
    aggregate = None if is_last else Store().aggregate(schedule.aggregate_key)
    targets = {upload.key for upload in schedule.targets.values()}
    failures: dict[str, str] = {}
    for position, (model, uploads) in enumerate(schedule.by_model):
        due = missing(uploads, audit.attacks)
        # Stored updates skip their clients, so without all of them there is no true FedAvg.
        is_whole = targets <= {upload.key for upload in due} if is_last else aggregate is None
        averaged = schedule.clients if is_whole and position == 0 else []
        counts.stored += len({upload.key for upload in uploads}) - len(due)
        if not due and not averaged:
            continue
        check_disk(len(due) * rounds_left, audit.featurizers, model.layout)
        progress(0, len(due), TRAINING)
        inbox = Inbox(model, due, audit.featurizers, progress, averaged)
        mean = engine.run(inbox)
        failures |= inbox.failures
        failed = sum(upload.key in inbox.failures for upload in due)
        counts.trained += len(due) - failed
        counts.failed += failed
        if averaged and (aggregate := mean) and not is_last and not inbox.averaged & set(failures):
            Store().put_aggregate(schedule.aggregate_key, aggregate)
    return aggregate, failures


def _keys(uploads: Uploads) -> Keys:
    return {sample: upload.key for sample, upload in uploads.items()}
