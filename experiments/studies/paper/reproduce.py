"""The audits that the paper's experiments consist of."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from attacks.centroid import NearestCentroid
from attacks.fitting import fit_plain
from experiments.launcher.launch import run_job
from experiments.studies.finetuning import finetune
from experiments.studies.paper import protocols
from experiments.studies.pricing import Pricing
from fedasr.corpora.reading import read_corpus
from fedasr.corpora.utterances import Corpus
from fedasr.errors import InputError, Problems, counted, listing
from fedasr.hardware.machine import describe_machine
from fedasr.models.model import Model
from fedasr.options.audit import AuditConfig
from fedasr.options.studies import ReproduceConfig
from fedasr.planning.plan import Selector, in_turns
from fedasr.progress import Progress
from fedasr.report.output import is_same, set_aside, write_report
from fedasr.results.questions import Result
from fedasr.results.summaries import PAPERS_ATTACK, PaperCell, Reproduction, WerChange
from fedasr.statistics.permutations import PermutationTest
from fedasr.statistics.splits import k_fold
from fedasr.statistics.verdict import AttackResult, Evidence
from fedasr.statistics.wer import WordErrors
from fedasr.storage.digests import speaker_order
from fedasr.storage.files import Say, absolute_model, check_output, folder_name, occupied, quiet
from server.audit.audit import audit_job
from server.audit.listener import Listener
from server.audit.preparation import Audit, prepare_attribute
from server.engines.local import LocalEngine
from server.federation.runtime import runtime_for
from server.questions.attribute import labeling_of

_Done = dict[tuple[str, str], tuple[Audit, Result]]


class PaperStep(NamedTuple):
    experiment: str
    protocol: protocols.Protocol
    model: str

    @property
    def is_finetuned(self) -> bool:
        return self.experiment in ("diverse-finetuning", "unseen-accents")

    @property
    def has_stale_attacker(self) -> bool:
        return self.experiment == "diverse-finetuning"


@dataclass
class PaperStudy:
    config: ReproduceConfig
    experiments: Sequence[str]
    shared: Mapping[str, Any] = field(default_factory=dict)

    def check(self) -> None:
        """A corpus that is left out is "not run". One that is given must be there."""
        problems, config = Problems(), self.config
        for name in set(self.experiments) - set(protocols.EXPERIMENTS):
            problems.add(f"Unknown experiment {name!r}. Choose: {listing(protocols.EXPERIMENTS)}.")
        corpora = [spec for name in ("saa", "ravdess", "torgo") if (spec := config.corpus(name))]
        if not corpora:
            problems.add("Give --saa, --ravdess or --torgo. `fedasr data` says how to get them.")
        for spec in filter(None, [*corpora, config.wer_corpus]):
            with problems.gather():
                read_corpus(spec)
        with problems.gather():
            check_output(config.out)
        with problems.gather():
            AuditConfig(corpus="demo", attribute="gender", out=config.out, **self.shared)
        problems.raise_any()

    def notes(self) -> Iterator[str]:
        """Of options that were given, but serve only experiments that were left out."""
        served = {
            "wer_corpus": {"diverse-finetuning"},
            "wer_utterances": {"diverse-finetuning"} if self.config.wer_corpus else set(),
            "epochs": {"diverse-finetuning", "unseen-accents"},
        }
        for key, experiments in served.items():
            if key in self.config.model_fields_set and experiments.isdisjoint(self.experiments):
                yield f"These experiments do not use --{key.replace('_', '-')}."
        if len(self.models) > 1 and self.config.model and "table1" not in self.experiments:
            yield "These experiments use only the first --model."

    @cached_property
    def models(self) -> list[str]:
        return [absolute_model(name) for name in self.config.model or protocols.MODELS]

    def steps(self) -> Iterator[PaperStep]:
        by_experiment = {
            "table1": protocols.TABLE_1,
            "layers": protocols.LAYERS,
            "accents": [protocols.accents(self._saa)],
            "diverse-finetuning": [protocols.finetuned_accents(self._saa)],
            "unseen-accents": [protocols.unseen_accents(self._saa)],
            "sensitivity": protocols.sensitivity(int(self.shared.get("seed", 0))),
        }
        for experiment in filter(self.experiments.__contains__, by_experiment):
            for model in self.models if experiment == "table1" else self.models[:1]:
                yield from (PaperStep(experiment, p, model) for p in by_experiment[experiment])

    def prepare(self, step: PaperStep, finetuned: bool = False) -> Audit:
        """Raises `InputError` with the reason why it cannot be run."""
        protocol, options = step.protocol, dict(step.protocol.options)
        if not (corpus := self.config.corpus(protocol.corpus)):
            raise InputError(f"--{protocol.corpus} was not given.")
        if "classes" in options and len(options["classes"]) < 2:
            raise InputError("The corpus has too few languages with enough speakers.")
        if cap := self.config.max_per_class:
            least = options.get("shadows_per_class", 0) + 2
            options["max_per_class"] = min(options["max_per_class"], max(cap, least))
        options["model"] = self.finetuned_model(step.model) if finetuned else step.model
        if finetuned and step.has_stale_attacker:
            options["stale_model"] = step.model
        out = self.config.out / PaperCell.folder_of(step.model, protocol.task)
        return prepare_attribute(AuditConfig(**{**self.shared, **options}, corpus=corpus, out=out))

    def finetuned_model(self, model: str) -> Path:
        config, seed = self.config, self.shared.get("seed", 0)
        name = f"{Path(model).name} {config.epochs} {config.max_per_class} {seed}"
        return config.out / "models" / folder_name(name)

    def finetuning(self, model: str) -> AuditConfig:
        """On the speakers of the audited accents whom that audit does not use."""
        audit = self.prepare(PaperStep("accents", protocols.accents(self._saa), model))
        used, audited = set(audit.plan.split.speakers), audit.config
        others = (u for u in (self._saa.utterances if self._saa else ()) if u.speaker not in used)
        left = {u.attributes.get("native_language") for u in others} - set(audited.shadow_only)
        if len(classes := [name for name in audited.classes if name in left]) < 2:
            raise InputError("No speakers are left for the fine-tuning.")
        cap = min(protocols.FINETUNING_SPEAKERS, self.config.max_per_class or 10**9)
        where, out = [f"speaker!={'|'.join(sorted(used))}"], self.finetuned_model(model)
        return audited.but(where=where, classes=classes, max_per_class=cap, out=out)

    @cached_property
    def _saa(self) -> Corpus | None:
        spec = self.config.corpus("saa")
        return read_corpus(spec) if spec else None


def run_study(study: PaperStudy, command: str, progress: Progress, say: Say) -> Reproduction:
    """Cells of an earlier reproduction in the same folder stay, unless they are run again.

    Before the first of them gets another outcome, the whole moves to `earlier/`.
    """
    out = study.config.out
    with occupied(out, say):
        reproduction = None
        with suppress(InputError):
            reproduction = Result.load(out)
        if not isinstance(reproduction, Reproduction):
            set_aside(out, with_model=False)
            reproduction = Reproduction(cells=[], commands=[], machine=describe_machine())
        reproduction.commands = list(dict.fromkeys([*reproduction.commands, command]))
        cells = {(cell.experiment, cell.model, cell.task): cell for cell in reproduction.cells}
        unsaved = {key: cell.audit for key, cell in cells.items() if cell.audit}
        done: _Done = {}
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


def _cell(study: PaperStudy, step: PaperStep, done: _Done, progress: Progress) -> PaperCell:
    protocol, key = step.protocol, (step.model, step.protocol.task)
    names = {"experiment": step.experiment, "task": protocol.task, "model": step.model}
    cell = PaperCell(**names, status="not run", paper=protocol.paper.get(step.model, ""))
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
        cell.demonstration = loading_trap(done[step.model, protocols.BASE_TRAINING][0], audit)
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
    config, selector = audit.config, Selector(audit.model, audit.config.seed)
    speech = in_turns(selector.by_speaker(read_corpus(corpus).utterances))
    utterances = [utterance for utterance in speech if not utterance.cut][:most]
    if not (utterances and audit.stale_model):
        return None

    def measure(model: Model) -> WordErrors:
        with runtime_for(config, LocalEngine(config.clients)) as runtime:
            return Pricing(config.but(model=model.name), runtime).untrained(utterances)

    before, after = measure(audit.stale_model), measure(audit.model)
    return WerChange(
        before=before.rate,
        after=after.rate,
        change_ci95=after.interval(minus=before),
        words=sum(before.words),
        speakers=len(set(before.speakers)),
    )
