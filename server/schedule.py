"""Which updates each round of an audit needs, and the keys under which they are stored."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property
from importlib.metadata import version
from itertools import chain

from fedasr.defenses.channel import Channel
from fedasr.hardware.machine import Hardware
from fedasr.planning.plan import Plan, Sample
from fedasr.results.findings import ADAPTIVE, NOISE_FREE, STALE
from fedasr.statistics.splits import draw_cohorts
from fedasr.storage.digests import digest
from fedasr.training.global_model import GlobalModel
from fedasr.training.recipe import Recipe
from fedasr.training.task import Task
from server.preparation import Audit

# Raise it whenever the same inputs would train to other weights.
_TRAINING_VERSION = 1


@cache
def training_versions() -> dict[str, str]:
    return {name: version(name) for name in ("numpy", "torch", "torchaudio", "transformers")}


@dataclass(frozen=True)
class Conditions:
    """All that decides an update, apart from the speech."""

    weights_hash: str
    model_settings: str
    recipe: Recipe
    hardware: Hardware
    seed: int
    round: int
    channel: Channel

    @classmethod
    def of(
        cls, audit: Audit, model: GlobalModel, hardware: Hardware, number: int = 1
    ) -> "Conditions":
        config, settings = audit.config, audit.model.settings_digest
        return cls(
            model.hash, settings, config.recipe, hardware, config.seed, number, audit.channel
        )

    def key(self, content: object) -> str:
        facts = asdict(replace(self, channel=Channel()))
        del facts["channel"]
        return digest(
            _TRAINING_VERSION, training_versions(), facts, content, *self.channel.identity
        )

    def without_cohorts(self) -> "Conditions":
        return replace(self, channel=replace(self.channel, cohort=1))

    def uploads(self, plan: Plan, samples: Iterable[int]) -> dict[int, "Upload"]:
        """For each of these samples, the upload that holds its update."""
        if self.channel.cohort == 1:
            return {int(i): Upload(self, (plan.samples[i],)) for i in samples}
        uploads: dict[int, Upload] = {}
        for members in draw_cohorts(plan.split, self.channel.cohort, self.seed, self.round):
            upload = Upload(self, tuple(plan.samples[i] for i in members))
            uploads |= dict.fromkeys(members, upload)
        return {int(i): uploads[i] for i in samples}


@dataclass(frozen=True)
class Upload:
    """What reaches the server: one speaker's update, or the mean of a cohort's."""

    conditions: Conditions
    samples: tuple[Sample, ...]

    @cached_property
    def key(self) -> str:
        return self.conditions.key([sample.content for sample in self.samples])

    @cached_property
    def members(self) -> list["Upload"]:
        """What its clients send, before any aggregation."""
        return [Upload(self.conditions, (sample,)) for sample in self.samples]


Uploads = dict[int, Upload]
"""By sample."""


@dataclass(frozen=True)
class Schedule:
    """One round of an audit."""

    targets: Uploads
    shadows: dict[str, list[Uploads]]
    """For each kind of shadows, their uploads through each of its channels."""
    by_model: list[tuple[GlobalModel, list[Upload]]]
    """All of these, with the W_g that they start from. The targets' comes first."""

    @property
    def clients(self) -> list[Upload]:
        """What FedAvg averages."""
        uploads = in_key_order(self.targets.values())
        return [member for upload in uploads for member in upload.members]

    @property
    def aggregate_key(self) -> str:
        return digest(sorted({upload.key for upload in self.clients}))


def schedule_round(audit: Audit, model: GlobalModel, hardware: Hardware, number: int) -> Schedule:
    plan, seed = audit.plan, audit.config.seed
    conditions = Conditions.of(audit, model, hardware, number)
    targets = conditions.uploads(plan, plan.split.targets)
    guess = replace(conditions, recipe=audit.config.shadow_recipe)
    # Under secure aggregation, the attacker can also study its own shadows one by one.
    adaptive = dict.fromkeys([guess, guess.without_cohorts()])
    shadows = {ADAPTIVE: [each.uploads(plan, plan.split.shadows) for each in adaptive]}
    if audit.is_obscured:
        clear = replace(guess, channel=audit.noise_free)
        shadows[NOISE_FREE] = [clear.uploads(plan, plan.split.shadows)]
    sides = chain([targets], *shadows.values())
    by_model = [(model, [upload for side in sides for upload in side.values()])]
    if number == 1 and (stale := audit.stale_model):
        if stale is not audit.model or audit.channel.on("model").stages:
            by_model.append((GlobalModel.build(stale, Channel(), seed), []))
        start, uploads = by_model[-1]
        # Where both train alike, these are the updates that an audit of the stale model has stored.
        settings = (stale if stale.trains_like(audit.model) else audit.model).settings_digest
        undefended = Channel(cohort=audit.channel.cohort)
        old = replace(
            conditions, weights_hash=start.hash, model_settings=settings, channel=undefended
        )
        shadows[STALE] = [old.uploads(plan, plan.split.shadows)]
        uploads += shadows[STALE][0].values()
    return Schedule(targets, shadows, by_model)


def in_key_order(uploads: Iterable[Upload]) -> list[Upload]:
    """Each once. Keys are hashes of content, so this order owes nothing to a label."""
    by_key = {upload.key: upload for upload in uploads}
    return [by_key[key] for key in sorted(by_key)]


def tasks_for(updates: Iterable[Upload]) -> list[Task]:
    """One training for all single updates that differ only in what is done after it."""
    tasks: dict[str, Task] = {}
    for update in updates:
        conditions, (sample,) = update.conditions, update.samples
        training = replace(conditions, channel=conditions.channel.on("audio", "model"))
        handles = tuple(utterance.handle for utterance in sample.utterances)
        task = Task(handles, conditions.recipe, conditions.round, {})
        task = tasks.setdefault(training.key(sample.content), task)
        task.defenses[update.key] = conditions.channel.spec
        task.sources.extend(stage.source for stage in conditions.channel.stages if stage.source)
    return list(tasks.values())
