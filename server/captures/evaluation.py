"""`fedasr evaluate`: the verdict on the capture of a user's own app, or of an earlier audit."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from attacks.catalog import check_attacks, choose_attacks, stored_attacks
from attacks.live.folder import CaptureFolder
from fedasr.capture import Capture
from fedasr.errors import AuditError, InputError, Problems, listing
from fedasr.hardware.machine import prepare_process
from fedasr.models.families import open_model
from fedasr.models.model import NOT_GIVEN
from fedasr.options.audit import AuditConfig
from fedasr.options.base import Speech, command_line
from fedasr.planning.labels import speaker_key
from fedasr.planning.plan import Truth
from fedasr.plugins import Choice, names_code
from fedasr.progress import Progress
from fedasr.report.findings import summarize
from fedasr.report.output import write_report
from fedasr.results.findings import Findings, RoundResult, Run, round_result
from fedasr.results.summaries import Overview
from fedasr.storage.digests import speaker_order
from fedasr.storage.files import folder_name, occupied
from server.audit.audit import own_options, written
from server.audit.kept import KeptCapture
from server.audit.preparation import with_permutations
from server.captures.shadows import shadow_trainer, shadows_audit
from server.captures.stored import open_capture
from server.evaluation import evaluate, question_named
from server.questions.attribute import check_class_sizes, labeling_of
from server.questions.groups import speakers_columns
from server.questions.question import Answer, Question
from server.questions.selection import Selection

_TRAINING = (
    *("optimizer", "lr", "steps", "mode", "precision", "utterances", "batch_size", "epochs"),
    *("defense", "device"),
)
_MOST_POINTS = 8


def evaluate_capture(
    path: Path,
    labels: Path | None,
    trainer: Choice | None,
    options: Mapping[str, Any],
    progress: Progress,
) -> Findings | Overview:
    source = open_capture(path)
    if isinstance(source, KeptCapture):
        usual = {key: source.index.config[key] for key in ("model", "language", "seed")}
        usual["out"] = source.path
    else:
        usual = {"model": source.record.model or NOT_GIVEN, "out": path}
    config = AuditConfig(**usual | dict(options), corpus=labels or source.path)
    prepare_process(config.threads)
    request = _Request(source, labels, trainer, set(options), str(usual["model"]), progress)
    with occupied(config.out):
        if config.attribute and "," not in config.attribute:
            return request.answer(config)
        return request.overview(config)


@dataclass(frozen=True)
class _Request:
    source: KeptCapture | CaptureFolder
    labels: Path | None
    trainer: Choice | None
    given: Collection[str]
    """The options that the caller set."""
    captured_model: str
    progress: Progress

    def overview(self, config: AuditConfig) -> Overview:
        """What the capture or the labels cannot answer is listed as not tested."""
        if config.classes:
            raise InputError("--classes needs one --attribute.")
        choose_attacks(config.attack)
        results, not_tested = [], {}
        for name in config.attribute.split(",") if config.attribute else self._questions(config):
            own = own_options(config.but(attribute=name, out=config.out / folder_name(name)))
            try:
                if config.attack and not own.attack:
                    raise InputError("None of the attacks that were named is for this question.")
                results.append(self.answer(own))
            except InputError as error:
                if config.attribute:
                    raise
                not_tested[name] = error.problems[0]
        if not results:
            raise InputError(*(f"Not tested: {name}. {why}" for name, why in not_tested.items()))
        cohort = min(len(entry.senders) for entry in self.source.entries() if not entry.failure)
        overview = summarize(config, cohort, results, not_tested, None)
        stamp = self._stamp(config) | {"of_own_app": isinstance(self.source, CaptureFolder)}
        return write_report(config.out, overview.model_copy(update=stamp))

    def answer(self, config: AuditConfig) -> Findings:
        source, kind = self.source, question_named(config.attribute)
        self._check_options(config)
        check_attacks(config.attack, kind.family, config.attribute)
        table = replace(config.speech, corpus=str(self.labels or ""))
        if isinstance(source, KeptCapture):
            part = source.part_for(table, config.folds if "folds" in config.given else None)
            attacks = source.attacks(config.attack, kind.family)
        else:
            attacks = stored_attacks(source.record.attacks, config.attack, kind.family)
        config = with_permutations(config, attacks, kind)
        model = open_model(config.model, config.language) if kind.needs_model else None
        question = kind(attacks, config.permutations, config.seed, config.folds, model)
        with occupied(config.out):
            if isinstance(source, KeptCapture):
                with source.loader(attacks, part.keys, self.progress) as load:
                    answer = evaluate(part.capture(load), part.plan, question, self.progress)
                answer.result.run = Run(stored=len(part.keys))
            else:
                answer = self._of_own_app(source, config, table, question)
            result = answer.result.model_copy(update=self._stamp(config, answer.result))
            return written(replace(answer, result=result), config.out)

    def _of_own_app(
        self, folder: CaptureFolder, config: AuditConfig, table: Speech, question: Question
    ) -> Answer:
        """Without a shadow corpus, the captured speakers are each other's shadows.

        With one, the filters and caps choose among its speakers, and all captured ones are targets.
        """
        capture, trainer, progress = folder.load(question.attacks), self.trainer, self.progress
        if not config.shadow_corpus:
            truth = question.read_truth(table, capture)
            answer = evaluate(capture, _capped(truth, capture, table), question, progress)
            answer.result.rounds = list(_by_round(capture, truth, table, question))
            return answer
        truth = question.read_truth(replace(table, where=()), capture)
        check_class_sizes(seen := Selection.of(capture, truth), needed=1)
        audit = shadows_audit(config, labeling_of(truth), question.attacks, trainer, self._is_known)
        with shadow_trainer(audit, trainer, folder.record.sends, progress) as shadows:
            return evaluate(*shadows.added_to(seen, folder), question, progress)

    @property
    def _is_known(self) -> bool:
        """Code that only the capture names is never imported."""
        model = self.captured_model
        return "model" in self.given or not (model == NOT_GIVEN or names_code(model))

    def _questions(self, config: AuditConfig) -> list[str]:
        known = speakers_columns(self.labels, config.columns) if self.labels else {}
        columns = sorted(set[str]().union(*known.values()))
        if isinstance(self.source, KeptCapture):
            return columns or list(self.source.index.parts)
        # Shadows from another corpus serve only for an attribute.
        return columns if config.shadow_corpus else ["speaker", "text", *columns]

    def _stamp(self, config: AuditConfig, found: Findings | None = None) -> dict[str, Any]:
        """The result of a kept capture also carries those options of its audit that still hold."""
        named = config.given.keys() & self.given
        own = config.model_dump(mode="json", include={*named, "attribute", "out"})
        flags = {"labels": self.labels, "trainer": self.trainer, **own}
        words = ["fedasr", "evaluate", str(self.source.path)]
        command = command_line(words, [flag for flag in flags.items() if flag[1]])
        record, given = config.record(), list(own)
        if isinstance(self.source, KeptCapture):
            audit = found or self.source.index
            record = audit.config | own | {"permutations": config.permutations}
            record["where"] = list(dict.fromkeys([*audit.config["where"], *config.where]))
            record["split"] = "kfold" if "folds" in own else record["split"]
            if self.labels or config.attribute != audit.config["attribute"]:
                record["classes"] = list(config.classes)
            given = [name for name in dict.fromkeys([*audit.given, *own]) if record[name] != []]
        return {"config": record, "command": command, "given": given}

    def _check_options(self, config: AuditConfig) -> None:
        problems, kind = Problems(), question_named(config.attribute)
        with problems.gather():
            config.refuse(*kind.unused_options)
            if isinstance(self.source, KeptCapture):
                config.refuse("shadow_corpus", "max_per_class", "max_per_speaker", "longest")
            elif config.attribute == "speaker":
                config.refuse("max_per_speaker", *([] if self.labels else ["where", "columns"]))
        if kind.needs_model and not self._is_known:
            problems.add("The text is spelled out by the model's tokenizer, so give --model.")
        if config.shadow_corpus and config.changed("folds"):
            problems.add("With a shadow corpus there is nothing to split: leave --folds out.")
        if not config.shadow_corpus:
            idle = config.changed(*(key for key in _TRAINING if key in self.given))
            if not kind.needs_model and "attribute" in self.given:
                idle += config.changed("language") if "language" in self.given else []
                idle += ["--model"] if config.model != self.captured_model else []
            if self.trainer:
                idle.append("--trainer")
            if idle:
                problems.add(
                    f"Nothing is trained without --shadow-corpus, so leave out {listing(idle)}."
                )
        problems.raise_any()


def _capped(truth: Truth, capture: Capture, caps: Speech) -> Truth:
    usable = {speaker_key(id_) for e in capture.entries if not e.failure for id_ in e.senders}
    left_out, taken = set(truth.left_out), Counter[str | None]()
    for speaker in speaker_order(usable - left_out, caps.seed):
        label = truth.labels.get(speaker)
        taken[label] += 1
        if label and caps.max_per_class and taken[label] > caps.max_per_class:
            left_out.add(speaker)
    return replace(truth, left_out=left_out, most_updates=caps.max_per_speaker)


def _by_round(
    capture: Capture, truth: Truth, caps: Speech, question: Question
) -> Iterator[RoundResult]:
    """Some evenly spaced rounds by themselves. One with too few speakers is left out."""
    rounds = sorted({entry.round for entry in capture.entries if not entry.failure})
    last_ones = range(question.rounds_needed - 1, len(rounds))
    if len(last_ones) < 2:
        return
    for end in dict.fromkeys(np.linspace(last_ones[0], last_ones[-1], _MOST_POINTS).astype(int)):
        some = capture.of_rounds(rounds[end + 1 - question.rounds_needed : end + 1])
        with suppress(InputError, AuditError):
            answer = evaluate(some, _capped(truth, some, caps), question)
            yield round_result(rounds[end], [answer.result])
