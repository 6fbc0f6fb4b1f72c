"""Running the federation until the store has every update that an audit needs."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from fedasr.digests import digest
from fedasr.errors import AuditError
from fedasr.models.checkpoint import Checkpoint
from fedasr.models.weights import Weights, hash_weights, weights_of
from fedasr.store import Store
from fedasr.training.hardware import Hardware
from fedasr.training.task import Task
from server.jobs import Engine, Job, Progress
from server.preparation import Prepared
from server.schedule import Setting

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
        weights, setting = self._first_round(self._prepared.checkpoint)
        self._collection.weights_hash = setting.weights_hash
        for number in range(1, self._config.rounds + 1):
            following = self._listen(weights, setting, advance=number < self._config.rounds)
            if following is not None:
                weights = following
                setting = replace(setting, weights_hash=hash_weights(weights), round=number + 1)
        if stale := self._prepared.stale_checkpoint:
            weights, setting = self._first_round(stale)
            tasks = setting.tasks(self._plan, self._plan.design.shadows, self._config.cohort)
            self._run(weights, tasks.values())
            self._collection.stale_shadows = _keys(tasks)
        return self._collection

    def _first_round(self, checkpoint: Checkpoint) -> tuple[Weights, Setting]:
        weights = weights_of(checkpoint.load(self._config.seed))
        return weights, Setting(
            weights_hash=hash_weights(weights),
            model_settings=self._prepared.checkpoint.settings_digest,
            recipe=self._config.recipe,
            hardware=self._collection.hardware,
            seed=self._config.seed,
            round=1,
        )

    def _listen(self, weights: Weights, setting: Setting, advance: bool) -> Weights | None:
        """Collect one round, and return the next global model where it is to `advance`."""
        plan, design, cohort = self._plan, self._plan.design, self._config.cohort
        guess = replace(setting, recipe=self._config.shadow_recipe)
        targets = setting.tasks(plan, design.targets, cohort)
        shadows = guess.tasks(plan, design.shadows, cohort)
        singles = guess.tasks(plan, design.shadows) if cohort > 1 else {}
        self._collection.rounds.append(Round(_keys(targets), _keys(shadows), _keys(singles)))

        following = None
        if advance:
            following = self._aggregate(weights, setting.tasks(plan, design.targets).values())
        wanted = {task.id for task in [*targets.values(), *shadows.values(), *singles.values()]}
        mean = self._run(weights, [*targets.values(), *shadows.values(), *singles.values()])
        is_whole = mean is not None and not wanted & self._collection.stored
        self._collection.aggregate_hash = hash_weights(mean) if mean and is_whole else None
        return following

    def _aggregate(self, weights: Weights, tasks: Iterable[Task]) -> Weights:
        """A round that the next one builds on is checkpointed, and otherwise redone whole."""
        tasks = list(tasks)
        key = digest(sorted(task.id for task in tasks))
        if (mean := self._store.aggregate(key, weights)) is None:
            if (mean := self._run(weights, tasks, whole=True)) is None:
                reason = self._collection.failures[tasks[0].id]
                raise AuditError(f"Every client failed. The first: {reason}.")
            if not any(task.id in self._collection.failures for task in tasks):
                self._store.put_aggregate(key, mean)
        return mean

    def _run(self, weights: Weights, tasks: Iterable[Task], whole: bool = False) -> Weights | None:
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
        job = Job(weights, due, featurizers, self._store, self._progress)
        self._progress(0, len(due))
        mean = self._engine.run(job)
        collection.trained.update(task.id for task in due)
        collection.failures |= job.failures
        return mean


def _keys(tasks: dict[int, Task]) -> Keys:
    return {sample: task.id for sample, task in tasks.items()}
