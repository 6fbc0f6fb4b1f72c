"""The adversary as an observer of a simulated federation. Its entries point into the store."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

from pydantic import BaseModel

from fedasr.capture import Entry
from fedasr.defenses.specs import Defenses
from fedasr.errors import AuditError, InputError
from fedasr.results.findings import Run
from fedasr.statistics.splits import draw_cohorts
from fedasr.statistics.verdict import ADAPTIVE, NOISE_FREE, STALE
from fedasr.storage.digests import derive_seed, digest, speaker_order, store_key
from fedasr.training.global_model import GlobalModel
from fedasr.training.task import Failure
from server.audit.capacity import check_disk, check_memory, check_room_to_keep
from server.audit.preparation import Audit
from server.federation.loop import Checkpoint, Federation, Observer, Round
from server.federation.runtime import Runtime
from server.federation.uploads import TRAINING, Conditions, Inbox, Upload, Wanted, in_key_order

Uploads = dict[int, Upload]


@dataclass(frozen=True)
class Schedule:
    targets: Uploads
    shadows: dict[str, list[Uploads]]
    """For each kind of shadows, their uploads by the defenses that they go through."""

    @property
    def sides(self) -> list[Uploads]:
        return list(chain([self.targets], *self.shadows.values()))

    @property
    def uploads(self) -> list[Upload]:
        """Each once. Those from the same weights come together, so that these travel once."""
        everyone = in_key_order(upload for side in self.sides for upload in side.values())
        return sorted(everyone, key=lambda upload: upload.conditions.sent.hash)


def schedule_round(audit: Audit, round_: Round) -> Schedule:
    split, conditions, picked = audit.plan.split, round_.conditions, round_.picked
    is_summed, config = conditions.defenses.cohort > 1, audit.config

    def side(samples: Iterable[int], others: GlobalModel | None, **changes: Any) -> Uploads:
        if not picked or is_summed:
            return uploads_of(audit, replace(conditions, **changes), samples, others)
        own = {int(i): replace(picked.get(i, conditions), **changes) for i in samples}
        return {i: Upload(given, (audit.plan.samples[i],)) for i, given in own.items()}

    guess: dict[str, Any] = {}
    if config.shadow_training != config.local_training:
        guess["local_training"] = config.shadow_training
    shadows = {ADAPTIVE: [side(split.shadows, round_.others, **guess)]}
    if is_summed:
        # The attacker can also study its own shadows one by one.
        single = replace(conditions.defenses, cohort=1)
        shadows[ADAPTIVE].append(side(split.shadows, round_.others, **guess, defenses=single))
    if audit.is_obscured:
        shadows[NOISE_FREE] = [side(split.shadows, None, **guess, defenses=audit.noise_free)]
    if conditions.round == 1 and (stale := audit.stale_model):
        start = conditions.sent
        if stale is not audit.model or audit.defenses.on("model").stages:
            start = GlobalModel.build(stale, Defenses(), conditions.seed)
        # Where both train alike, these are the updates that an audit of the stale model has stored.
        settings = (stale if stale.trains_like(audit.model) else audit.model).settings_digest
        undefended = Defenses(cohort=audit.seen.cohort)
        old = replace(conditions, sent=start, model_settings=settings, defenses=undefended)
        shadows[STALE] = [uploads_of(audit, replace(old, common=None), split.shadows)]
    targets = [target for target in split.targets if not picked or target in picked]
    return Schedule(side(targets, round_.others), shadows)


def uploads_of(
    audit: Audit, conditions: Conditions, samples: Iterable[int], others: GlobalModel | None = None
) -> Uploads:
    plan, cohort = audit.plan, conditions.defenses.cohort
    if others and audit.defenses.cohort > 1:
        return _isolated(audit, conditions, samples, others)
    if cohort == 1:
        return {int(i): Upload(conditions, (plan.samples[i],)) for i in samples}
    uploads: Uploads = {}
    for members in draw_cohorts(plan.split, cohort, conditions.seed, conditions.round):
        uploads |= dict.fromkeys(
            members, Upload(conditions, tuple(plan.samples[i] for i in members))
        )
    return {int(i): uploads[i] for i in samples}


def _isolated(
    audit: Audit, conditions: Conditions, samples: Iterable[int], others: GlobalModel
) -> Uploads:
    """Each has a sum of its own. The first few other speakers stand in for the rest of a fleet."""
    one_each = {sample.speaker: sample for sample in audit.plan.samples}
    queue = speaker_order(one_each, conditions.seed)[: audit.defenses.cohort]
    uploads = {}
    for index in map(int, samples):
        target = audit.plan.samples[index]
        # Sums that shared their noise would let it be subtracted.
        draw = derive_seed(target.content) if audit.is_obscured else 0
        theirs = replace(conditions, sent=others, draw=draw)
        mates = [Upload(theirs, (one_each[s],)) for s in queue if s != target.speaker]
        uploads[index] = Upload(conditions, (target,), tuple(mates[: audit.defenses.cohort - 1]))
    return uploads


class StoppedByGuard(AuditError):
    """Every target refused the weights of the first round. The message is the first's reason."""


class Recorded(BaseModel):
    entries: list[Entry] = []
    shadows: dict[str, list[list[Entry]]] = {}
    run: Run = Run()
    warnings: list[str] = []

    def everything(self) -> Iterator[Entry]:
        return chain(self.entries, *chain(*self.shadows.values()))

    @property
    def keys(self) -> set[str]:
        return {entry.key for entry in self.everything() if not entry.failure}

    @property
    def failures(self) -> dict[int, str]:
        return {int(s): e.failure for e in self.everything() if e.failure for s in e.senders}

    def first_keys(self) -> dict[int, str]:
        """Returns each sample's key in the first round: as a target, or else as a shadow."""
        entries = chain(self.shadows[ADAPTIVE][0], self.entries)
        return {int(sender): e.key for e in entries if e.round == 1 for sender in e.senders}

    @property
    def clearest(self) -> dict[int, str]:
        """Single updates of the first round, with as little noise as there is."""
        if NOISE_FREE not in self.shadows:
            return self.first_keys()
        return {int(e.senders[0]): e.key for e in self.shadows[NOISE_FREE][0] if e.round == 1}


class Listener(Observer[Recorded]):
    def __init__(self, audit: Audit, runtime: Runtime) -> None:
        self.audit, self._runtime, self.notes = audit, runtime, Recorded()
        self._whole = audit.kept if audit.config.keep == "updates" else None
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
        return self.first_round.conditions.sent.hash != self.federation.start.sent.hash

    def listen(self) -> Recorded:
        check_memory(self.audit)
        if choice := self.audit.config.own_strategy:
            from server.federation.grid import SimulatedGrid

            plan = self.audit.plan
            targets = {node: plan.samples[node] for node in sorted(plan.split.targets.tolist())}
            budget = self.federation.rounds if self.audit.defenses.privacy else None
            grid = SimulatedGrid(self.federation, lambda number: targets, [self], budget)
            grid.follow(choice)
            self.notes.warnings = list(grid.notes())
            return self.notes
        if self.federation.rounds == 1:
            self.federation.run([self], needs_model=False)
            return self.notes
        if stored := self._stored():
            return stored.model_copy(update={"run": Run(stored=len(stored.keys))})
        store, key = self._runtime.store, digest(self.key, sorted(self.audit.attacks.featurizers))
        checkpoint = Checkpoint(store.tensors_path(key), key)
        saved = checkpoint.load()
        if saved and not self._has(Recorded.model_validate_json(saved[0].observers[0]).keys):
            checkpoint.path.unlink()
        del saved
        replace(self.federation, checkpoint=checkpoint).run([self], needs_model=False)
        checkpoint.path.unlink(missing_ok=True)
        if not self.notes.failures:
            store.remember(self.key, Recorded, self.notes)
        return self.notes

    def needs_devices(self) -> bool:
        if self.federation.rounds > 1:
            return self._stored() is None
        return bool(self.missing(schedule_round(self.audit, self.first_round).uploads))

    def missing(self, uploads: Iterable[Upload]) -> list[Upload]:
        return [upload for upload in uploads if not self._has([upload.key])]

    def wants(self, round_: Round) -> Wanted:
        audit, conditions = self.audit, round_.conditions
        if round_.picked:
            self._check_picked(round_.picked, conditions)
        if conditions.round == 1:
            self.first_round = round_ = self._as_first(round_)
        self._schedule = schedule_round(audit, round_)
        due = self.missing(uploads := self._schedule.uploads)
        self.notes.run.stored += len(uploads) - len(due)
        if due:
            left, layout = self.federation.rounds - conditions.round + 1, conditions.sent.layout
            check_disk(self._runtime.store, len(due) * left, audit.featurizers, layout)
            if audit.kept:
                check_room_to_keep(audit, [upload.conditions.sent for upload in due], left)
            self._runtime.progress(0, len(due), TRAINING)
        keep = self._whole.put_update if self._whole else None
        return Wanted(due, audit.featurizers, self._runtime.store, keep)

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
        if model and inbox.replies:
            recorded.run.aggregate_hash = model.hash

    def _check_picked(self, picked: Mapping[int, Conditions], first: Conditions) -> None:
        if first.round > 1 and not self.notes.entries:
            raise InputError("An audit needs the strategy to pick some device in its first round.")
        is_everyone = len(picked) == len(self.audit.plan.split.targets)
        is_alike = len({conditions.key() for conditions in picked.values()}) == 1
        if first.defenses.cohort > 1 and not (is_everyone and is_alike):
            raise InputError(
                "An audit draws the cohorts of secure aggregation itself, so the strategy has to "
                "send every device the same message. --server isolate tests a server that does not."
            )

    def _entries(self, uploads: Uploads, failed: Mapping[str, Failure]) -> Iterator[Entry]:
        audit, senders = self.audit, defaultdict(list)
        for sample, upload in uploads.items():
            senders[upload.key].append(str(sample))
        for key, upload in {upload.key: upload for upload in uploads.values()}.items():
            given, notes = upload.conditions, self._runtime.store.notes(key)
            entry = Entry(key=key, round=given.round, senders=senders[key], sent=given.sent.hash)
            entry.noisy, own = audit.is_obscured, given.local_training
            norm = next((getattr(s.defense, "norm", 0) for s in given.defenses.stages), 0)
            entry.settings = {"lr": own.lr, "proximal-mu": own.proximal, "clipping_norm": norm}
            if key in failed:
                entry.failure = failed[key].text
            # A trap leaves most weights without a gradient on purpose, and so does top-k.
            elif notes and not (audit.server.alters and self.is_altered):
                entry.moved = notes.moved / audit.noise_free.encoding.fraction
            if notes and audit.config.own_strategy and self.federation.start.sends_loss:
                entry.extras = [{"metrics.train_loss": notes.loss or 0}]
            yield entry

    def _as_first(self, round_: Round) -> Round:
        """A guard accepts the shipped weights, so those updates are stored as without one."""
        given = round_.conditions
        if round_.others or round_.picked or given.sent.hash != self.federation.start.sent.hash:
            return round_
        return Round(replace(given, defenses=replace(given.defenses, guard=None)))

    def _has(self, keys: Iterable[str]) -> bool:
        audit, store, whole = self.audit, self._runtime.store, self._whole
        needed = audit.featurizers if audit.kept else audit.attacks.featurizers
        return all(store.has(key, needed) and (not whole or whole.has_update(key)) for key in keys)

    def _stored(self) -> Recorded | None:
        """Later rounds' keys follow from weights that are not kept, so the keys are."""
        recorded = self._runtime.store.recall(self.key, Recorded)
        return recorded if recorded and self._has(recorded.keys) else None

    @cached_property
    def key(self) -> str:
        audit, sides = self.audit, schedule_round(self.audit, self.first_round).sides
        keys = [{sample: upload.key for sample, upload in side.items()} for side in sides]
        split = audit.plan.split
        cohorts = audit.defenses.cohort, split.blocks.tolist(), split.speakers.tolist()
        server = audit.server.name, repr(audit.defenses.guard)
        return store_key("entries", keys, self.federation.rounds, cohorts, server)


def train_together(audits: Sequence[Audit], runtime: Runtime) -> None:
    """Store the first rounds of audits that can share a training.

    A client that fails here is tried again, and reported, by its own audit.
    """
    groups = defaultdict(list)
    for audit in audits:
        check_memory(audit)
        groups[audit.config.model, audit.server.name, audit.defenses.on("audio", "model")].append(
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
