"""The adversary as an observer of a simulated federation. Its entries point into the store."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain

from pydantic import BaseModel

from fedasr.capture import Entry
from fedasr.errors import AuditError
from fedasr.results.circumstances import Run
from fedasr.statistics.scores import ADAPTIVE, NOISE_FREE
from fedasr.storage.digests import digest, store_key
from fedasr.training.global_model import GlobalModel
from fedasr.training.task import Failure
from server.audit.capacity import check_disk, check_memory
from server.audit.preparation import Audit
from server.audit.schedule import Uploads, schedule_round
from server.federation.checkpoint import Checkpoint
from server.federation.inbox import TRAINING, Inbox, Wanted
from server.federation.loop import Federation, Noting, Round
from server.federation.runtime import Runtime
from server.federation.uploads import Upload, in_key_order


class StoppedByGuard(AuditError):
    """Every target refused the weights of the first round. The message is the first's reason."""


class Recorded(BaseModel):
    """These are the parts of a `Capture` that grow with each round."""

    entries: list[Entry] = []
    shadows: dict[str, list[list[Entry]]] = {}
    run: Run = Run()

    def everything(self) -> Iterator[Entry]:
        return chain(self.entries, *chain(*self.shadows.values()))

    @property
    def keys(self) -> set[str]:
        return {entry.key for entry in self.everything() if not entry.failure}

    @property
    def failures(self) -> dict[int, str]:
        """Reasons, by sample."""
        return {int(s): e.failure for e in self.everything() if e.failure for s in e.senders}

    def first_keys(self, *kinds: str) -> dict[int, str]:
        """By sample, of the first round: the targets', or else those of these kinds of shadows."""
        entries = chain(*(self.shadows[kind][0] for kind in kinds), self.entries)
        return {int(sender): e.key for e in entries if e.round == 1 for sender in e.senders}

    @property
    def clearest(self) -> dict[int, str]:
        """Single updates of the first round, with as little noise as there is."""
        if NOISE_FREE not in self.shadows:
            return self.first_keys(ADAPTIVE)
        return {int(e.senders[0]): e.key for e in self.shadows[NOISE_FREE][0] if e.round == 1}


class Listener(Noting[Recorded]):
    """A listener observes an audit's federation, and has the store keep the updates it needs."""

    def __init__(self, audit: Audit, runtime: Runtime) -> None:
        self.audit, self._runtime, self.notes = audit, runtime, Recorded()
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

    @property
    def is_altered(self) -> bool:
        """Whether the targets are sent other weights than the true W_g."""
        return self.first_round.conditions.sent.hash != self.federation.start.sent.hash

    def listen(self) -> Recorded:
        """Run the federation until the store has every update that the audit needs."""
        check_memory(self.audit)
        if self.federation.rounds == 1:
            self.federation.run([self], needs_model=False)
            return self.notes
        if stored := self._stored():
            return stored.model_copy(update={"run": Run(stored=len(stored.keys))})
        store, key = self._runtime.store, digest(self._key, sorted(self.audit.attacks.featurizers))
        checkpoint = Checkpoint(store.tensors_path(key), key)
        saved = checkpoint.load()
        if saved and not self._has(Recorded.model_validate_json(saved[0].observers[0]).keys):
            checkpoint.path.unlink()
        del saved
        replace(self.federation, checkpoint=checkpoint).run([self], needs_model=False)
        checkpoint.path.unlink(missing_ok=True)
        if not self.notes.failures:
            store.remember(self._key, Recorded, self.notes)
        return self.notes

    def needs_devices(self) -> bool:
        if self.federation.rounds > 1:
            return self._stored() is None
        return bool(self.missing(schedule_round(self.audit, self.first_round).uploads))

    def missing(self, uploads: Iterable[Upload]) -> list[Upload]:
        return [upload for upload in uploads if not self._has([upload.key])]

    def wants(self, round_: Round) -> Wanted:
        audit, conditions = self.audit, round_.conditions
        if conditions.round == 1:
            self.first_round = round_ = self._as_first(round_)
        self._schedule = schedule_round(audit, round_)
        due = self.missing(uploads := self._schedule.uploads)
        self.notes.run.stored += len(uploads) - len(due)
        if due:
            updates = len(due) * (self.federation.rounds - conditions.round + 1)
            check_disk(self._runtime.store, updates, audit.featurizers, conditions.sent.layout)
            self._runtime.progress(0, len(due), TRAINING)
        return Wanted(due, audit.featurizers, self._runtime.store)

    def sees(self, number: int, model: GlobalModel | None, inbox: Inbox) -> None:
        recorded, schedule, failed = self.notes, self._schedule, inbox.failed
        failures = [failed[u.key] for u in schedule.targets.values() if u.key in failed]
        if len(failures) == len(schedule.targets) and all(f.code == "guard" for f in failures):
            if number == 1:
                raise StoppedByGuard(failures[0].text)
            raise AuditError(f"In round {number}, {failures[0]}. Give --rounds {number - 1}.")
        if not inbox.replies and number < self.federation.rounds:
            raise AuditError(f"Every client failed. The first: {next(iter(failed.values()))}.")
        recorded.entries += self._entries(schedule.targets, failed)
        for kind, sides in schedule.shadows.items():
            so_far = recorded.shadows.setdefault(kind, [[] for _ in sides])
            for entries, uploads in zip(so_far, sides, strict=True):
                entries += self._entries(uploads, failed)
        lost = sum(upload.key in failed for upload in inbox.wanted.uploads)
        recorded.run.trained += len(inbox.wanted.uploads) - lost
        recorded.run.failed += lost
        recorded.run.aggregate_hash = model.hash if model and inbox.replies else None

    def _entries(self, uploads: Uploads, failed: Mapping[str, Failure]) -> Iterator[Entry]:
        audit, senders = self.audit, defaultdict(list)
        for sample, upload in uploads.items():
            senders[upload.key].append(str(sample))
        for key, upload in {upload.key: upload for upload in uploads.values()}.items():
            given, notes = upload.conditions, self._runtime.store.notes(key)
            entry = Entry(key=key, round=given.round, senders=senders[key], sent=given.sent.hash)
            entry.noisy = audit.is_obscured
            if key in failed:
                entry.failure = failed[key].text
            # A trap leaves most weights without a gradient on purpose, and so does top-k.
            elif notes and not self.is_altered:
                entry.moved = notes.moved / audit.noise_free.encoding.fraction
            yield entry

    def _as_first(self, round_: Round) -> Round:
        """A guard accepts the shipped weights, so those updates are stored as without one."""
        given = round_.conditions
        if round_.others or given.sent.hash != self.federation.start.sent.hash:
            return round_
        return Round(replace(given, channel=replace(given.channel, guard=None)))

    def _has(self, keys: Iterable[str]) -> bool:
        return all(self._runtime.store.has(key, self.audit.attacks.featurizers) for key in keys)

    def _stored(self) -> Recorded | None:
        """Later rounds' keys follow from weights that are not kept, so the keys are."""
        recorded = self._runtime.store.recall(self._key, Recorded)
        return recorded if recorded and self._has(recorded.keys) else None

    @cached_property
    def _key(self) -> str:
        audit, sides = self.audit, schedule_round(self.audit, self.first_round).sides
        keys = [{sample: upload.key for sample, upload in side.items()} for side in sides]
        split = audit.plan.split
        cohorts = audit.channel.cohort, split.blocks.tolist(), split.speakers.tolist()
        server = audit.server.name, repr(audit.channel.guard)
        return store_key("entries", keys, self.federation.rounds, cohorts, server)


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
