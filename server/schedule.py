"""Which updates each round of an audit needs, and the keys under which they are stored."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from importlib.metadata import version

import numpy as np

from fedasr.defenses.stack import Stack
from fedasr.digests import digest
from fedasr.models.global_model import GlobalModel
from fedasr.planning.plan import Plan, Sample
from fedasr.training.hardware import Hardware
from fedasr.training.recipe import Recipe
from fedasr.training.task import Task
from server.preparation import Prepared

# Raise it whenever the same inputs would train to other weights.
_TRAINING_VERSION = 1


@cache
def training_versions() -> dict[str, str]:
    return {name: version(name) for name in ("numpy", "torch", "torchaudio", "transformers")}


@dataclass(frozen=True)
class Setting:
    """All that decides an update, apart from the speech."""

    weights_hash: str
    model_settings: str
    recipe: Recipe
    hardware: Hardware
    seed: int
    round: int
    defenses: Stack

    @classmethod
    def of(
        cls, prepared: Prepared, model: GlobalModel, hardware: Hardware, number: int = 1
    ) -> "Setting":
        config, settings = prepared.config, prepared.checkpoint.settings_digest
        return cls(
            model.hash, settings, config.recipe, hardware, config.seed, number, prepared.defenses
        )

    def key(self, content: object) -> str:
        facts = asdict(replace(self, defenses=Stack()))
        del facts["defenses"]
        versions = training_versions()
        return digest(_TRAINING_VERSION, versions, facts, content, *self.defenses.identity)

    def task(self, cohort: Sequence[Sample]) -> Task:
        content = [sample.content for sample in cohort]
        members = tuple(tuple(clip.utterance.handle for clip in s.clips) for s in cohort)
        training = replace(self, defenses=self.defenses.on("audio", "model")).key(content)
        return Task(
            self.key(content), members, self.recipe, self.round, self.defenses.spec, training
        )

    def tasks(self, plan: Plan, samples: Iterable[int], cohort: int = 1) -> dict[int, Task]:
        """For each of these samples, the task whose reply holds its update."""
        if cohort == 1:
            return {int(i): self.task([plan.samples[i]]) for i in samples}
        tasks: dict[int, Task] = {}
        for members in self._cohorts(plan, cohort):
            task = self.task([plan.samples[i] for i in members])
            tasks = dict.fromkeys(members, task) | tasks
        return {int(i): tasks[i] for i in samples}

    def _cohorts(self, plan: Plan, size: int) -> list[list[int]]:
        """Drawn anew each round, within a fold so that none holds both shadows and targets."""
        cohorts = []
        for block in np.unique(plan.design.blocks):
            seen: Counter[str] = Counter()
            places = {}
            for i in np.flatnonzero(plan.design.blocks == block).tolist():
                speaker = plan.samples[i].speaker
                seen[speaker] += 1
                # Everyone has a first turn before anyone has a second, to mix different speakers.
                places[i] = (seen[speaker], digest(self.seed, self.round, speaker, seen[speaker]))
            queue = sorted(places, key=places.__getitem__)
            # The last cohort is filled up from the first, so that nobody hides in a smaller crowd.
            cohorts += [(queue + queue)[i : i + size] for i in range(0, len(queue), size)]
        return cohorts


def round_tasks(prepared: Prepared, setting: Setting) -> list[dict[int, Task]]:
    """Those of the targets, of the shadows, and under secure aggregation of each shadow alone."""
    plan, design, cohort = prepared.plan, prepared.plan.design, prepared.config.cohort
    guess = replace(setting, recipe=prepared.config.shadow_recipe)
    return [
        setting.tasks(plan, design.targets, cohort),
        guess.tasks(plan, design.shadows, cohort),
        guess.tasks(plan, design.shadows) if cohort > 1 else {},
    ]
