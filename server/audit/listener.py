"""The adversary as an observer of the federation. It has the store keep what an audit needs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, cycle

from pydantic import BaseModel

from fedasr.defenses.built_in import REFUSED
from fedasr.errors import AuditError
from fedasr.results.circumstances import Run
from fedasr.statistics.scores import ADAPTIVE, NOISE_FREE
from fedasr.statistics.splits import Observations, Rows
from fedasr.storage.digests import digest
from fedasr.training.global_model import GlobalModel
from server.audit.capacity import check_disk, check_memory
from server.audit.preparation import Audit
from server.audit.schedule import Uploads, schedule_round
from server.federation.checkpoint import Checkpoint
from server.federation.inbox import TRAINING, Inbox, Wanted
from server.federation.loop import Federation, Observer, Round
from server.federation.runtime import Runtime
from server.federation.uploads import Upload, in_key_order

Keys = dict[int, str]
"""The store's key for each sample."""


class StoppedByGuard(AuditError):
    """This error means that every target refused the weights of the first round."""

    def __init__(self, server: str, reason: str) -> None:
        super().__init__(
            f"The devices' guard stopped this server ({server}): no target sent an update. Another "
            "server may get past a guard, and only differential privacy proves anything."
        )
        self.reason = reason


class Received(BaseModel):
    """This lists what reached the server over all rounds, by the store's keys."""

    targets: list[Keys] = []
    shadows: dict[str, list[list[Keys]]] = {}
    """By kind, then by round, then by channel."""
    failures: dict[int, str] = {}
    """Reasons, by sample."""
    run: Run = Run()

    @property
    def keys(self) -> set[str]:
        sides = chain(self.targets, *chain(*self.shadows.values()))
        return {key for side in sides for s, key in side.items() if s not in self.failures}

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


class Listener(Observer):
    """A listener observes an audit's federation, and has the store keep the updates it needs."""

    def __init__(self, audit: Audit, runtime: Runtime) -> None:
        self.audit, self._runtime, self.received = audit, runtime, Received()
        self.federation = Federation(
            audit.model,
            audit.conditions(audit.global_model(), runtime.engine.hardware()),
            audit.config.rounds,
            lambda round_: in_key_order(self._schedule.targets.values()),
            runtime.engine,
            audit.server,
            progress=runtime.progress,
        )

    @cached_property
    def first_round(self) -> Round:
        return self._as_first(self.federation.round(1, self.federation.start.sent))

    def _as_first(self, round_: Round) -> Round:
        """A guard accepts the shipped weights, so those updates are stored as without one."""
        given = round_.conditions
        if round_.others or given.sent.hash != self.federation.start.sent.hash:
            return round_
        return Round(replace(given, channel=replace(given.channel, guard=None)))

    @property
    def is_altered(self) -> bool:
        """Whether the targets are sent other weights than the true W_g."""
        return self.first_round.conditions.sent.hash != self.federation.start.sent.hash

    def listen(self) -> Received:
        """Run the federation until the store has every update that the audit needs."""
        check_memory(self.audit)
        if self.audit.config.rounds == 1:
            self.federation.run([self], needs_model=False)
            return self.received
        if stored := self._stored():
            return stored.model_copy(update={"run": Run(stored=len(stored.keys))})
        store, key = self._runtime.store, digest(self._key, sorted(self.audit.attacks.featurizers))
        checkpoint = Checkpoint(store.tensors_path(key), key)
        saved = checkpoint.load()
        if saved and not self._has(Received.model_validate_json(saved[0].observers[0]).keys):
            checkpoint.path.unlink()
        del saved
        replace(self.federation, checkpoint=checkpoint).run([self], needs_model=False)
        checkpoint.path.unlink(missing_ok=True)
        if not self.received.failures:
            store.remember(self._key, Received, self.received)
        return self.received

    def needs_devices(self) -> bool:
        if self.audit.config.rounds > 1:
            return self._stored() is None
        return bool(self.missing(schedule_round(self.audit, self.first_round).uploads))

    def missing(self, uploads: Iterable[Upload]) -> list[Upload]:
        return [upload for upload in uploads if not self._has([upload.key])]

    @property
    def noted(self) -> str:
        return self.received.model_dump_json()

    @noted.setter
    def noted(self, text: str) -> None:
        self.received = Received.model_validate_json(text)

    def wants(self, round_: Round) -> Wanted:
        audit, conditions = self.audit, round_.conditions
        if conditions.round == 1:
            self.first_round = round_ = self._as_first(round_)
        self._schedule = schedule_round(audit, round_)
        due = self.missing(uploads := self._schedule.uploads)
        self.received.run.stored += len(uploads) - len(due)
        if due:
            updates = len(due) * (audit.config.rounds - conditions.round + 1)
            check_disk(self._runtime.store, updates, audit.featurizers, conditions.sent.layout)
            self._runtime.progress(0, len(due), TRAINING)
        return Wanted(due, audit.featurizers, self._runtime.store)

    def sees(self, number: int, model: GlobalModel | None, inbox: Inbox) -> None:
        received, schedule, failures = self.received, self._schedule, inbox.failures
        reasons = [failures.get(upload.key, "") for upload in schedule.targets.values()]
        if all(reason.startswith(REFUSED) for reason in reasons):
            if number == 1:
                raise StoppedByGuard(self.audit.server.name, reasons[0])
            raise AuditError(f"In round {number}, {reasons[0]}. Give --rounds {number - 1}.")
        if not inbox.replies and number < self.audit.config.rounds:
            raise AuditError(f"Every client failed. The first: {next(iter(failures.values()))}.")
        received.targets.append(_keys(schedule.targets))
        for kind, by_channel in schedule.shadows.items():
            received.shadows.setdefault(kind, []).append(list(map(_keys, by_channel)))
        for side in schedule.sides:
            received.failures |= {s: failures[u.key] for s, u in side.items() if u.key in failures}
        failed = sum(upload.key in failures for upload in inbox.wanted.uploads)
        received.run.trained += len(inbox.wanted.uploads) - failed
        received.run.failed += failed
        received.run.aggregate_hash = model.hash if model and inbox.replies else None

    def _has(self, keys: Iterable[str]) -> bool:
        return all(self._runtime.store.has(key, self.audit.attacks.featurizers) for key in keys)

    def _stored(self) -> Received | None:
        """Later rounds' keys follow from weights that are not kept, so the keys are."""
        received = self._runtime.store.recall(self._key, Received)
        return received if received and self._has(received.keys) else None

    @cached_property
    def _key(self) -> str:
        sides = list(map(_keys, schedule_round(self.audit, self.first_round).sides))
        split, server = self.audit.plan.split, self.audit.server.name
        cohorts = self.audit.channel.cohort, split.blocks.tolist(), split.speakers.tolist()
        guard = repr(self.audit.channel.guard)
        return digest("rounds", sides, self.audit.config.rounds, cohorts, server, guard)


def train_together(audits: Sequence[Audit], runtime: Runtime) -> None:
    """Store the first rounds of audits that can share a training.

    A client that fails here is tried again, and reported, by its own audit.
    """
    groups = defaultdict(list)
    for audit in audits:
        check_memory(audit)
        groups[audit.config.model, audit.server.name, audit.channel.on("audio", "model")].append(
            audit
        )
    for group in groups.values():
        start, due = group[0].global_model(), []
        for audit in group:
            listener = Listener(replace(audit, start=start), runtime)
            uploads = schedule_round(audit, listener.first_round).uploads
            # Each audit has cohorts of its own, and all their sums would be open at once.
            due += listener.missing(upload for upload in uploads if len(upload.parts) == 1)
        featurizers = {id_: f for audit in group for id_, f in audit.featurizers.items()}
        if due := sorted(in_key_order(due), key=lambda upload: upload.conditions.sent.hash):
            check_disk(runtime.store, len(due), featurizers, start.layout)
            runtime.engine.run(Inbox(Wanted(due, featurizers, runtime.store), (), runtime.progress))


def _keys(uploads: Uploads) -> Keys:
    return {sample: upload.key for sample, upload in uploads.items()}
