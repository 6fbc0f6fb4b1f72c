"""The updates that the paper's experiments still need, and the time that they will take."""

import time
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from attacks.featurizer import extract_features
from clients.client import SimulatedClient
from experiments.studies.paper.reproduce import PaperStep, PaperStudy, shortfall
from fedasr.defenses.specs import Defenses
from fedasr.errors import InputError
from fedasr.planning.attribute import label_corpus, select_by_class
from fedasr.planning.plan import Selector
from fedasr.planning.sources import Source
from fedasr.report.tables import Cell, Table
from fedasr.statistics.verdict import ADAPTIVE
from fedasr.training.global_model import GlobalModel
from fedasr.training.task import Task
from server.audit.listener import Listener, schedule_round
from server.audit.preparation import Audit
from server.engines.local import LocalEngine
from server.federation.runtime import runtime_for


class Forecast:
    """A forecast counts a study's missing updates, and times one for each model and corpus."""

    def __init__(self, study: PaperStudy) -> None:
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
            rows.append([*names, count, str(timedelta(seconds=round(duration))), note])
        rows.append(["all", "", "", updates, str(timedelta(seconds=round(seconds))), ""])
        return Table(["Experiment", "Task", "Model", "New updates", "Time", "Note"], rows)

    def _step(self, step: PaperStep) -> tuple[int, float, str]:
        study = self._study
        awaits_model = step.is_finetuned and not study.finetuned_model(step.model).exists()
        audit = study.prepare(step, step.is_finetuned and not awaits_model)
        config, samples = audit.config, audit.plan.samples
        with runtime_for(config, LocalEngine(config.clients)) as runtime:
            listener = Listener(audit, runtime)
            schedule = schedule_round(audit, listener.first_round)
            count, uploads = 0, list(schedule.uploads)
            if awaits_model:
                count = len(samples) + self._finetuning_steps(step, audit)
                stale = schedule.shadows[ADAPTIVE][0].values() if step.has_stale_attacker else ()
                uploads = list(stale)
            # Each update counts for the first step that needs it.
            new = {upload.key for upload in listener.missing(uploads)} - self._counted
        self._counted |= new
        count += len(new)
        if count and (key := (step.model, config.corpus)) not in self._seconds_a_step:
            self._seconds_a_step[key] = _time_one_step(audit, listener.first_round.conditions.sent)
        seconds = count and count * config.steps * self._seconds_a_step[step.model, config.corpus]
        note = shortfall(step.protocol, audit)
        return count, seconds, note and f"reduced: {note}"

    def _finetuning_steps(self, step: PaperStep, audit: Audit) -> int:
        config = self._study.finetuning(step.model)
        if str(config.out) in self._counted:
            return 0
        self._counted.add(str(config.out))
        labeled = label_corpus(config.speech, Source())
        groups = select_by_class(*labeled, Selector(audit.model, config.seed), config.speech)
        return self._study.config.epochs * sum(map(len, groups))


def _time_one_step(audit: Audit, model: GlobalModel) -> float:
    firsts = [sample.utterances[0] for sample in audit.plan.samples]
    utterance = sorted(firsts, key=lambda each: each.recording.seconds)[len(firsts) // 2]
    client = SimulatedClient(audit.config.clients, [utterance])
    client.network(client.model(audit.config.model), audit.defenses, model.weights)
    start = time.perf_counter()
    one_step = replace(audit.config.local_training, steps=1)
    task = Task((utterance.handle,), audit.config.model, one_step, 1, {"": Defenses()})
    (reply,) = client.run(task, model.weights)
    extract_features(audit.attacks.featurizers, model.layout, model.weights, reply.weights)
    return time.perf_counter() - start
