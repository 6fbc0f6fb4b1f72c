"""`fedasr evaluate`: the verdict on what a `PassiveAdversary` captured in a user's own app."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from attacks.catalog import check_attacks, stored_attacks
from attacks.live.folder import CaptureFolder, RunRecord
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
from fedasr.results.findings import Findings, RoundResult, round_result
from fedasr.storage.digests import speaker_order
from fedasr.storage.files import occupied
from server.audit.audit import written
from server.captures.shadows import shadow_trainer, shadows_audit
from server.evaluation import evaluate, question_named
from server.questions.attribute import check_class_sizes, labeling_of
from server.questions.question import Question
from server.questions.selection import Selection

_TRAINING = ("optimizer", "lr", "steps", "mode", "precision", "utterances", "batch_size", "epochs")
_MOST_POINTS = 8


def evaluate_capture(
    path: Path,
    labels: Path | None,
    trainer: Choice | None,
    options: Mapping[str, Any],
    progress: Progress,
) -> Findings:
    """Without a shadow corpus, the captured speakers are each other's shadows.

    With one, the filters and caps choose among its speakers, and all captured ones are targets.
    """
    folder = CaptureFolder.latest(path)
    record = folder.record
    given = {"model": record.model or NOT_GIVEN, "out": path, **options}
    config = AuditConfig(**given, corpus=labels or folder.path)
    # Code that only the capture names is never imported.
    is_known = "model" in options or not (record.model is None or names_code(record.model))
    _check_options(config, record, labels, trainer, is_known)
    prepare_process(config.threads)
    kind = question_named(config.attribute)
    check_attacks(config.attack, kind.family, config.attribute)
    attacks = stored_attacks(record.attacks, config.attack, kind.family)
    model = open_model(config.model, config.language) if kind.needs_model else None
    question = kind(attacks, config.permutations, config.seed, config.folds, model)

    capture = folder.load(attacks)
    flags = {"labels": labels, "trainer": trainer, **config.model_dump(include=set(options))}
    capture.circumstances.config = config.record()
    capture.circumstances.command = command_line(
        ["fedasr", "evaluate", str(folder.path)], [flag for flag in flags.items() if flag[1]]
    )
    table = replace(config.speech, corpus=str(labels or ""))
    with occupied(config.out):
        if config.shadow_corpus:
            truth = kind.read_truth(replace(table, where=()), capture)
            check_class_sizes(seen := Selection.of(capture, truth), needed=1)
            audit = shadows_audit(config, labeling_of(truth), attacks, trainer, is_known)
            with shadow_trainer(audit, trainer, record.sends, progress) as shadows:
                answer = evaluate(*shadows.added_to(seen, folder), question, progress)
        else:
            truth = kind.read_truth(table, capture)
            answer = evaluate(capture, _capped(truth, capture, table), question, progress)
            answer.result.rounds = list(_by_round(capture, truth, table, question))
        return written(answer, config.out)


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


def _check_options(
    config: AuditConfig,
    record: RunRecord,
    labels: Path | None,
    trainer: Choice | None,
    is_known: bool,
) -> None:
    problems, kind = Problems(), question_named(config.attribute)
    with problems.gather():
        config.refuse(*kind.unused_options)
        if config.attribute == "speaker":
            config.refuse("max_per_speaker", *([] if labels else ["where", "columns"]))
    if kind.needs_model and not is_known:
        problems.add("The text is spelled out by the model's tokenizer, so give --model.")
    if config.shadow_corpus and config.changed("folds"):
        problems.add("With a shadow corpus there is nothing to split: leave --folds out.")
    if not config.shadow_corpus:
        idle = config.changed(*(k for k in (*_TRAINING, "defense", "device") if k in config.given))
        if not kind.needs_model:
            idle += config.changed("language")
            idle += ["--model"] if config.model != (record.model or NOT_GIVEN) else []
        if trainer:
            idle.append("--trainer")
        if idle:
            problems.add(
                f"Nothing is trained without --shadow-corpus, so leave out {listing(idle)}."
            )
    problems.raise_any()
