"""Running a study, and forecasting how long that takes."""

import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import numpy as np

from attacks.centroid import NearestCentroid
from attacks.featurizer import extract_features
from attacks.fitting import fit_plain
from clients.client import SimulatedClient
from experiments.launcher.launch import run_job
from experiments.studies.finetuning import finetune
from experiments.studies.paper import protocols
from experiments.studies.paper.study import Step, Study
from fedasr.corpora.reading import read_corpus
from fedasr.defenses.specs import Channel
from fedasr.errors import InputError, counted, listing
from fedasr.hardware.machine import describe_machine, detect_hardware
from fedasr.models.model import Model
from fedasr.models.weights import hash_weights, weights_of
from fedasr.planning.attribute import label_corpus, select_by_class
from fedasr.planning.plan import Selector, in_turns
from fedasr.planning.sources import Source
from fedasr.progress import Progress
from fedasr.report.output import is_same, set_aside, write_report
from fedasr.report.tables import Cell, Table
from fedasr.results.questions import Result
from fedasr.results.summaries import PAPERS_ATTACK, PaperCell, Reproduction, WerChange
from fedasr.statistics.permutations import PermutationTest
from fedasr.statistics.splits import k_fold
from fedasr.statistics.verdict import ADAPTIVE, AttackResult, Evidence
from fedasr.statistics.wer import WordErrors, speech_digest, word_errors
from fedasr.storage.digests import speaker_order, store_key
from fedasr.storage.files import Say, occupied, quiet
from fedasr.storage.store import Store
from fedasr.training.global_model import GlobalModel
from fedasr.training.task import Task
from server.audit.audit import audit_job
from server.audit.listener import Listener, schedule_round
from server.audit.preparation import Audit
from server.engines.local import LocalEngine
from server.federation.runtime import runtime_for
from server.federation.uploads import Upload
from server.questions.attribute import labeling_of


def run_study(study: Study, command: str, progress: Progress, say: Say) -> Reproduction:
    """Cells of an earlier reproduction in the same folder stay, unless they are run again.

    Before the first of them gets another outcome, the whole moves to `earlier/`.
    """
    out = study.config.out
    with occupied(out, say):
        reproduction = _earlier(study)
        reproduction.commands = list(dict.fromkeys([*reproduction.commands, command]))
        cells = {(cell.experiment, cell.model, cell.task): cell for cell in reproduction.cells}
        unsaved = {key: cell.audit for key, cell in cells.items() if cell.audit}
        done: dict[str, tuple[Audit, Result]] = {}
        for step in study.steps():
            say(f"{step.experiment}: {step.protocol.task} on {step.model}")
            cell = _cell(study, step, done, progress)
            key = (cell.experiment, cell.model, cell.task)
            if cell.audit or key not in cells or not cells[key].audit:
                cells[key] = cell
            reproduction.cells = list(cells.values())
            if cell.audit and key in unsaved and not is_same(cell.audit, unsaved[key]):
                set_aside(out, with_model=False)
                unsaved = {}
            if cell.audit:
                write_report(out, reproduction, extends=True)
        return write_report(out, reproduction, extends=True)


def shortfall(protocol: protocols.Protocol, audit: Audit, failed: int = 0) -> str:
    pairs = {(audit.plan.speakers[sender], label) for sender, label in audit.plan.labels.items()}
    sizes = Counter(label for _, label in pairs)
    counts = {name: sizes[name] for name in labeling_of(audit.plan).classes}
    short = [name for name, n in protocol.speakers.items() if counts.get(name, 0) < n]
    if not failed and counts.keys() <= protocol.speakers.keys() - short:
        return f"it lacks {listing(short)}, and the other classes are full" if short else ""
    shadows = audit.config.shadows_per_class
    return (
        ", ".join(f"{name} ({count})" for name, count in counts.items())
        + (f"; {counted(shadows, 'shadow')} each" if shadows else "")
        + (f"; {counted(failed, 'client')} failed" if failed else "")
    )


def _earlier(study: Study) -> Reproduction:
    with suppress(InputError):
        if isinstance(earlier := Result.load(study.config.out), Reproduction):
            return earlier
    set_aside(study.config.out, with_model=False)
    return Reproduction(cells=[], commands=[], machine=describe_machine())


def _cell(
    study: Study, step: Step, done: dict[str, tuple[Audit, Result]], progress: Progress
) -> PaperCell:
    protocol = step.protocol
    paper = protocol.paper.get(step.model, "")
    names = {"experiment": step.experiment, "task": protocol.task, "model": step.model}
    cell = PaperCell(**names, status="not run", paper=paper)
    key = f"{step.model} {protocol.task}"
    try:
        if key not in done:
            study.prepare(step)
            if step.is_finetuned:
                finetune(study.finetuning(step.model), study.config.epochs, progress)
            audit = study.prepare(step, step.is_finetuned)
            done[key] = audit, run_job(audit_job, audit.config, progress, quiet)[0]
    except InputError as error:
        cell.note = error.problems[0]
        return cell
    audit, cell.audit = done[key]
    cell.note = shortfall(protocol, audit, cell.audit.run.failed)
    cell.status = "reduced" if cell.note else "full"
    if step.experiment == "diverse-finetuning" and study.config.wer_corpus:
        cell.wer = wer_change(audit, study.config.wer_corpus, study.config.wer_utterances)
    if protocol.task == protocols.OTHER_SEED:
        cell.demonstration = loading_trap(done[f"{step.model} {protocols.BASE_TRAINING}"][0], audit)
    return cell


def loading_trap(first: Audit, second: Audit) -> dict[str, AttackResult]:
    """How a perfect accuracy can come from nothing, from two audits that differ in their seed.

    The Wav2Vec2 checkpoint lacks `masked_spec_embed`, so each load draws it anew. If each class is
    trained from a load of its own, the statistics of W_s tell the loads apart, whatever the labels.
    """
    config, speakers = first.config, first.plan.split.speakers
    labels = np.isin(speakers, speaker_order(speakers, config.seed)[::2]).astype(int)
    split = k_fold(labels, speakers, config.folds, config.seed)
    test = PermutationTest(split, labels, ("heads", "tails"), config.permutations, config.seed)
    (featurizer,) = first.attacks.members[PAPERS_ATTACK]

    def features(audit: Audit) -> np.ndarray:
        with runtime_for(config, LocalEngine(config.clients)) as runtime:
            keys = Listener(replace(audit, plan=first.plan), runtime).listen().first_keys()
            return runtime.store.features([keys[s] for s in range(len(labels))], featurizer).values

    one, other = features(first), features(second)
    variants = {"one load": one, "a load for each class": np.where(labels[:, None], one, other)}
    evidence = Evidence(failed=0, unmoved=0, unread=(), doubts=())
    # One by one, so that neither p-value is corrected for the other.
    return {
        name: test.run({name: fit_plain(test, values, NearestCentroid())}, evidence)[name]
        for name, values in variants.items()
    }


def wer_change(audit: Audit, corpus: str, most: int) -> WerChange | None:
    config, store = audit.config, Store()
    hardware = detect_hardware(config.precision, config.device)
    selector = Selector(audit.model, config.seed)
    speech = in_turns(selector.by_speaker(read_corpus(corpus).utterances))
    utterances = [utterance for utterance in speech if not utterance.cut][:most]
    if not (utterances and audit.stale_model):
        return None

    def measure(model: Model) -> WordErrors:
        network = model.load(config.seed).to(hardware.device)
        start = hash_weights(weights_of(network)), model.settings_digest
        key = store_key("wer", start, speech_digest(utterances), repr(hardware))
        return store.remembered(
            key, WordErrors, lambda: word_errors(network, model, utterances, hardware)
        )

    before, after = measure(audit.stale_model), measure(audit.model)
    return WerChange(
        before=before.rate,
        after=after.rate,
        change_ci95=after.interval(minus=before),
        words=sum(before.words),
        speakers=len(set(before.speakers)),
    )


class Forecast:
    """A forecast says how many updates a study still needs, and how long they will take.

    It times one update for each model and corpus, and stores nothing.
    """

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
        audit = study.prepare(step, step.is_finetuned and not awaits_model)
        config, samples = audit.config, audit.plan.samples
        with runtime_for(config, LocalEngine(config.clients)) as runtime:
            listener = Listener(audit, runtime)
            schedule = schedule_round(audit, listener.first_round)
            if awaits_model:
                count = len(samples) + self._finetuning_steps(step, audit)
                stale = schedule.shadows[ADAPTIVE][0].values() if step.has_stale_attacker else ()
                count += self._count(listener.missing(stale))
            else:
                count = self._count(listener.missing(schedule.uploads))
        if count and (key := (step.model, config.corpus)) not in self._seconds_a_step:
            self._seconds_a_step[key] = _time_one_step(audit, listener.first_round.conditions.sent)
        seconds = count and count * config.steps * self._seconds_a_step[step.model, config.corpus]
        note = shortfall(step.protocol, audit)
        return count, seconds, note and f"reduced: {note}"

    def _count(self, uploads: Iterable[Upload]) -> int:
        """Each update counts for the first step that needs it."""
        new = {upload.key for upload in uploads} - self._counted
        self._counted |= new
        return len(new)

    def _finetuning_steps(self, step: Step, audit: Audit) -> int:
        config = self._study.finetuning(step.model)
        if str(config.out) in self._counted:
            return 0
        self._counted.add(str(config.out))
        corpus = Source().corpus(config.corpus, ())
        labeled = label_corpus(corpus, config.where, config.attribute, config.classes)
        groups = select_by_class(labeled, Selector(audit.model, config.seed), config.speech)
        return self._study.config.epochs * sum(map(len, groups))


def _time_one_step(audit: Audit, model: GlobalModel) -> float:
    firsts = [sample.utterances[0] for sample in audit.plan.samples]
    utterance = sorted(firsts, key=lambda each: each.recording.seconds)[len(firsts) // 2]
    client = SimulatedClient(audit.config.clients, [utterance])
    client.network(client.model(audit.config.model), audit.channel, model.weights)
    start = time.perf_counter()
    one_step = replace(audit.config.local_training, steps=1)
    task = Task((utterance.handle,), audit.config.model, one_step, 1, {"": Channel()})
    (reply,) = client.run(task, model.weights)
    extract_features(audit.attacks.featurizers, model.layout, model.weights, reply.weights)
    return time.perf_counter() - start


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
