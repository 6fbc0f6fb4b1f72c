"""Which updates each round of an audit needs, and the keys under which they are stored."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from importlib.metadata import version

import numpy as np

from fedasr.digests import digest
from fedasr.planning.plan import Plan, Sample
from fedasr.training.hardware import Hardware
from fedasr.training.recipe import Recipe
from fedasr.training.task import Task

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

    def task(self, cohort: Sequence[Sample]) -> Task:
        content = [sample.content for sample in cohort]
        key = digest(_TRAINING_VERSION, training_versions(), asdict(self), content)
        members = tuple(tuple(clip.utterance.handle for clip in s.clips) for s in cohort)
        return Task(key, members, self.recipe, self.round)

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
