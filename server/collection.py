"""Running the federation until the store has every update that an audit needs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from fedasr.defenses.stack import Stack
from fedasr.digests import digest
from fedasr.errors import AuditError
from fedasr.models.global_model import GlobalModel
from fedasr.models.weights import Weights
from fedasr.store import Store
from fedasr.training.hardware import Hardware
from fedasr.training.task import Task
from server.jobs import Engine, Job
from server.preparation import Prepared, global_model
from server.schedule import Setting, round_tasks
from server.status import Progress

Keys = dict[int, str]
"""The store's key for each sample."""


@dataclass(frozen=True)
class Round:
    targets: Keys
    shadows: Keys
    """Made as the attacker believes that the targets' updates are made."""
    single_shadows: Keys
    """Under secure aggregation, the attacker can also study its own shadows one by one."""


@dataclass
class Collection:
    hardware: Hardware
    weights_hash: str = ""
    rounds: list[Round] = field(default_factory=list)
    stale_shadows: Keys = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    """Reasons, by key."""
    trained: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)
    aggregate_hash: str | None = None
    """Of the last round's FedAvg, if all of its clients took part in this run."""


class Collector:
    def __init__(self, prepared: Prepared, engine: Engine, progress: Progress) -> None:
        self._prepared, self._engine, self._progress = prepared, engine, progress
        self._config, self._plan = prepared.config, prepared.plan
        self._store = Store()
        self._collection = Collection(engine.hardware())

    def collect(self) -> Collection:
        prepared, config, hardware = self._prepared, self._config, self._collection.hardware
        model = global_model(prepared.checkpoint, prepared.defenses, config.seed)
        self._collection.weights_hash = model.hash
        for number in range(1, config.rounds + 1):
            model = self._listen(model, Setting.of(prepared, model, hardware, number))
        if stale := prepared.stale_checkpoint:
            model = global_model(stale, Stack(), config.seed)
            setting = replace(Setting.of(prepared, model, hardware), defenses=Stack())
            if stale.trains_like(prepared.checkpoint):
                # These are then the updates that an audit of the stale model has stored.
                setting = replace(setting, model_settings=stale.settings_digest)
            tasks = setting.tasks(self._plan, self._plan.design.shadows, config.cohort)
            self._run(model, tasks.values())
            self._collection.stale_shadows = _keys(tasks)
        return self._collection

    def _listen(self, model: GlobalModel, setting: Setting) -> GlobalModel:
        """Collect one round, and return the model that the next one starts from."""
        plan, collection = self._plan, self._collection
        targets, shadows, singles = round_tasks(self._prepared, setting)
        collection.rounds.append(Round(_keys(targets), _keys(shadows), _keys(singles)))
        following = model
        if setting.round < self._config.rounds:
            clients = list(setting.tasks(plan, plan.design.targets).values())
            following = model.moved_to(self._aggregate(model, clients))
        mean = self._run(model, targets.values())
        is_whole = mean and not collection.stored & {task.id for task in targets.values()}
        collection.aggregate_hash = model.hash_after(mean) if mean and is_whole else None
        del mean
        self._run(model, [*shadows.values(), *singles.values()])
        return following

    def _aggregate(self, model: GlobalModel, tasks: Sequence[Task]) -> Weights:
        """A round that the next one builds on is checkpointed, and otherwise redone whole."""
        key = digest(sorted(task.id for task in tasks))
        if (mean := self._store.aggregate(key)) is None:
            if (mean := self._run(model, tasks, whole=True)) is None:
                reason = self._collection.failures[tasks[0].id]
                raise AuditError(f"Every client failed. The first: {reason}.")
            if not any(task.id in self._collection.failures for task in tasks):
                self._store.put_aggregate(key, mean)
        return mean

    def _run(
        self, model: GlobalModel, tasks: Iterable[Task], whole: bool = False
    ) -> Weights | None:
        collection, featurizers = self._collection, self._prepared.arsenal.featurizers
        due = []
        # Keys are hashes of content, so this order owes nothing to a label.
        for key, task in sorted({task.id: task for task in tasks}.items()):
            if key in collection.trained:
                continue
            if whole or not self._store.has(key, featurizers):
                due.append(task)
            else:
                collection.stored.add(key)
        if not due:
            return None
        job = Job(model, due, featurizers, self._progress)
        self._progress(0, len(due))
        mean = self._engine.run(job)
        collection.trained.update(task.id for task in due)
        collection.failures |= job.failures
        return mean


def first_round(
    prepared: Prepared, hardware: Hardware, *, shadows_only: bool = False
) -> tuple[GlobalModel, dict[str, Task]]:
    """W_g, and by key the tasks of round one that the store lacks."""
    model = global_model(prepared.checkpoint, prepared.defenses, prepared.config.seed)
    targets, *shadows = round_tasks(prepared, Setting.of(prepared, model, hardware))
    sides = shadows if shadows_only else [targets, *shadows]
    store, featurizers = Store(), prepared.arsenal.featurizers
    tasks = {task.id: task for side in sides for task in side.values()}
    return model, {key: task for key, task in tasks.items() if not store.has(key, featurizers)}


def _keys(tasks: dict[int, Task]) -> Keys:
    return {sample: task.id for sample, task in tasks.items()}
