"""The verdict on what a live adversary captured in a user's own app."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from attacks.adversary import Adversary
from attacks.catalog import check_attacks, stored_attacks
from attacks.live.capture import Capture, RunRecord
from fedasr.errors import AuditError, InputError, Problems, listing
from fedasr.hardware.machine import prepare_process, serial_operations
from fedasr.models.opaque import NOT_GIVEN
from fedasr.options.audit import AuditConfig
from fedasr.options.base import command_line
from fedasr.plugins.objects import Choice, names_code
from fedasr.progress import Progress, silent
from fedasr.results.findings import Findings
from fedasr.results.rounds import RoundResult
from fedasr.results.scored import round_result
from fedasr.statistics.scores import ADAPTIVE
from fedasr.storage.files import check_output
from server.audit.audit import written
from server.captures.replies import CapturedReplies
from server.captures.shadows import own_shadows, with_shadows
from server.doubts import OTHER_CORPUS
from server.questions.catalog import question_named
from server.questions.evidence import Evidence, count_by_class
from server.questions.question import Answer, Posed

_TRAINING = ("optimizer", "lr", "steps", "mode", "precision", "utterances", "batch_size", "epochs")
_MOST_POINTS = 8
"""So many rounds at most are scored one by one."""


def evaluate_capture(
    folder: Path,
    labels: Path | None,
    trainer: Choice | None,
    options: Mapping[str, Any],
    progress: Progress,
) -> Findings:
    """Without a shadow corpus, the captured speakers are each other's shadows.

    With one, the filters and caps choose among its speakers, and all captured ones are targets.
    """
    capture = Capture.latest(folder)
    record = capture.record()
    given = {"model": record.model or NOT_GIVEN, "out": folder, **options}
    config = AuditConfig(**given, corpus=labels or capture.folder)
    flags = {"labels": labels, "trainer": trainer, **config.model_dump(include=set(options))}
    command = command_line(
        ["fedasr", "evaluate", str(capture.folder)], [f for f in flags.items() if f[1]]
    )
    # Code that only the capture names is never imported.
    is_known = "model" in options or not (record.model is None or names_code(record.model))
    _check_options(config, folder, record, trainer, is_known)
    prepare_process(config.threads)
    kind = question_named(config.attribute)
    check_attacks(config.attack, kind.attacks, config.attribute)
    replies = CapturedReplies(
        capture, stored_attacks(record.attacks, config.attack, kind.attacks), config
    )
    posed = kind.of_capture(config, labels, replies)
    if not config.shadow_corpus:
        answer = _answer(posed, replies, command, progress)
        answer.result.rounds = list(_by_round(config, labels, replies, answer.result))
        return written(answer, config.out)
    with own_shadows(config, posed, trainer, is_known, record.sends, progress) as shadows:
        posed, in_store = with_shadows(posed, replies, shadows)
        return written(_answer(posed, replies, command, progress, in_store), config.out)


def _answer(
    posed: Posed,
    replies: CapturedReplies,
    command: str,
    progress: Progress,
    in_store: Mapping[tuple[str, str], Path] | None = None,
) -> Answer:
    """`in_store` has the files of shadows that were trained here, by key and featurizer."""
    capture, attacks, circumstances = (
        replies.capture,
        replies.attacks,
        replies.circumstances(command),
    )
    circumstances.skipped += posed.skipped
    circumstances.doubts += posed.doubts
    circumstances.warnings += [*posed.warnings, *attacks.warnings(posed.question.attacks)]
    if in_store:
        unused = (("not used", s.label) for s in circumstances.skipped for _ in range(s.count))
        circumstances.incidents |= count_by_class(unused)
        circumstances.doubts.append(OTHER_CORPUS)

    def path_of(key: str, featurizer: str) -> Path:
        return (in_store or {}).get((key, featurizer)) or capture.features_path(key, featurizer)

    adversary = Adversary(
        attacks, {ADAPTIVE: posed.observations}, path_of, capture.layout(), progress=progress
    )
    with serial_operations():
        return posed.question.answer(Evidence(adversary, circumstances, posed.sources))


def _by_round(
    config: AuditConfig, labels: Path | None, replies: CapturedReplies, result: Findings
) -> Iterator[RoundResult]:
    """Some evenly spaced rounds by themselves. One with too few speakers is left out."""
    kind, rounds = question_named(config.attribute), sorted(replies.chosen)
    last_ones = range(kind.rounds_needed - 1, len(rounds))
    if len(last_ones) < 2:
        return
    for end in dict.fromkeys(np.linspace(last_ones[0], last_ones[-1], _MOST_POINTS).astype(int)):
        window = rounds[end + 1 - kind.rounds_needed : end + 1]
        some = CapturedReplies(replies.capture, replies.attacks, config, window)
        with suppress(InputError, AuditError):
            found = _answer(kind.of_capture(config, labels, some), some, "", silent).result
            yield round_result(rounds[end], [found])


def _check_options(
    config: AuditConfig, folder: Path, record: RunRecord, trainer: Choice | None, is_known: bool
) -> None:
    problems, kind = Problems(), question_named(config.attribute)
    with problems.gather():
        check_output(config.out, folder)
    with problems.gather():
        config.refuse(*kind.unused_options)
    if kind.needs_model and not is_known:
        problems.add("The text is spelled out by the model's tokenizer, so give --model.")
    if config.shadow_corpus and config.changed("folds"):
        problems.add("With a shadow corpus there is nothing to split: leave --folds out.")
    if not config.shadow_corpus:
        idle = config.changed(
            *(key for key in (*_TRAINING, "defense", "device") if key in config.given)
        )
        if not kind.needs_model:
            idle += config.changed("language")
            idle += ["--model"] if config.model != (record.model or NOT_GIVEN) else []
        if idle := idle + ["--trainer"] * bool(trainer):
            problems.add(
                f"Nothing is trained without --shadow-corpus, so leave out {listing(idle)}."
            )
    problems.raise_any()
