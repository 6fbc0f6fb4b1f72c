"""How many updates a study still needs, and how long they will take here."""

import time
from collections.abc import Iterable
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from attacks.capture import capture_update
from clients.host import Host
from experiments.paper.run import shortfall
from experiments.paper.study import Step, Study
from fedasr.errors import InputError
from fedasr.models.global_model import GlobalModel
from fedasr.planning.plan import open_pool
from fedasr.planning.selection import Selector
from fedasr.planning.sources import Files
from fedasr.report.tables import Cell, Table
from fedasr.training.hardware import detect_hardware
from fedasr.training.task import Task
from server.collection import first_round
from server.preparation import Prepared


class Forecast:
    """Times one update for each model and corpus, and stores nothing."""

    def __init__(self, study: Study) -> None:
        self._study = study
        self._counted: set[str] = set()
        self._seconds_a_step: dict[tuple[str, str], float] = {}

    def table(self) -> Table:
        rows: list[list[Cell]] = []
        updates, seconds = 0, 0.0
        for step in self._study.steps():
            try:
                count, duration, note = self._step(step)
            except InputError as error:
                count, duration, note = 0, 0.0, f"not run: {error.problems[0]}"
            updates, seconds = updates + count, seconds + duration
            names = [step.experiment, step.protocol.task, Path(step.model).name]
            rows.append([*names, count, _clock(duration), note])
        rows.append(["all", "", "", updates, _clock(seconds), ""])
        return Table(["Experiment", "Task", "Model", "New updates", "Time", "Note"], rows)

    def _step(self, step: Step) -> tuple[int, float, str]:
        study = self._study
        awaits_model = step.is_finetuned and not study.finetuned_model(step.model).exists()
        prepared = study.prepare(step, step.is_finetuned and not awaits_model)
        config, samples = prepared.config, prepared.plan.samples
        hardware = detect_hardware(config.precision, config.device)
        model, missing = first_round(prepared, hardware)
        if awaits_model:
            count = len(samples) + self._finetuning_steps(step, prepared)
        else:
            count = self._count(missing)
        if step.has_stale_attacker:
            count += self._count(first_round(study.prepare(step), hardware, shadows_only=True)[1])
        if count and (key := (step.model, config.corpus)) not in self._seconds_a_step:
            self._seconds_a_step[key] = _time_one_step(prepared, model)
        seconds = count and count * config.steps * self._seconds_a_step[step.model, config.corpus]
        note = shortfall(step.protocol, prepared)
        return count, seconds, note and f"reduced: {note}"

    def _count(self, keys: Iterable[str]) -> int:
        """Each update counts for the first step that needs it."""
        new = set(keys) - self._counted
        self._counted |= new
        return len(new)

    def _finetuning_steps(self, step: Step, prepared: Prepared) -> int:
        config = self._study.finetuning(step.model)
        if str(config.out) in self._counted:
            return 0
        self._counted.add(str(config.out))
        corpus = Files().corpus(config.corpus, ())
        pool = open_pool(corpus, config.where, config.attribute, config.classes)
        selector = Selector(prepared.checkpoint.family, config.seed, config.max_per_class)
        return self._study.config.epochs * len(selector.select(pool.utterances, pool.labeling))


def _time_one_step(prepared: Prepared, model: GlobalModel) -> float:
    clips = sorted((s.clips[0] for s in prepared.plan.samples), key=lambda c: c.recording.seconds)
    utterance = clips[len(clips) // 2].utterance
    host = Host(prepared.config, [utterance])
    host.network(prepared.defenses, model.weights)
    start = time.perf_counter()
    task = Task("forecast", ((utterance.handle,),), replace(prepared.config.recipe, steps=1), 1)
    reply = host.run(task, model.weights)
    capture_update(prepared.arsenal.featurizers, model.layout, model.weights, reply.weights)
    return time.perf_counter() - start


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
