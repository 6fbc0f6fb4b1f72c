"""The verdict on what a live adversary captured in a user's own app."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from attacks.catalog import stored_attacks
from attacks.fitting import Observations
from attacks.live.capture import Capture, RunRecord
from experiments.capture_speech import evaluate_speech
from experiments.heard import Heard, sort_replies
from fedasr.corpora.reading import takes_columns
from fedasr.corpora.values import column_name
from fedasr.errors import InputError, Problems, Skipped, listing
from fedasr.hardware.machine import prepare_process
from fedasr.models.families import names_code
from fedasr.models.opaque import NOT_GIVEN, OpaqueModel
from fedasr.options.audit import SPEAKER, TEXT, AuditConfig, split_commas
from fedasr.progress import Progress
from fedasr.questions.attribute import AttributeQuestion
from fedasr.questions.confounds import count_by_class
from fedasr.questions.labels import read_labels, speaker_key
from fedasr.report.output import write_report
from fedasr.report.wording import command_line
from fedasr.results.findings import ADAPTIVE, Findings
from fedasr.statistics import splits
from fedasr.storage.features import Features
from fedasr.storage.files import check_writable
from fedasr.storage.store import Store
from server.findings import ask, conclude
from server.preparation import Audit, check_attacks, prepare_attribute
from server.shadows import ShadowTrainer, with_trainer

_RECIPE = ("optimizer", "lr", "steps", "mode", "precision", "utterances")


def evaluate_capture(
    folder: Path,
    labels: Path | None,
    trainer: str | None,
    options: Mapping[str, Any],
    progress: Progress,
) -> Findings:
    """Without a shadow corpus, the captured speakers are each other's shadows.

    With one, the filters and caps choose among its speakers, and all captured ones are targets.
    """
    capture = Capture.latest(folder)
    record, attribute = capture.record(), options.get("attribute")
    flags = {key: value for key, value in {"labels": labels, "trainer": trainer}.items() if value}
    command = command_line(["fedasr", "evaluate", str(capture.folder)], flags | dict(options))
    given = {"model": record.model or NOT_GIVEN, "out": folder, **options}
    given["corpus"] = labels or capture.folder
    # Code that only the capture names is never imported.
    is_known = "model" in options or not (record.model is None or names_code(record.model))
    if column_name(attribute or "") in (SPEAKER, TEXT):
        config = AuditConfig(**given)
        _check_options(config, record, trainer)
        if config.attribute == TEXT and not is_known:
            raise InputError("The text is spelled out by the model's tokenizer, so give --model.")
        return evaluate_speech(capture, labels, config, command)
    if labels is None:
        raise InputError("Give --labels. Only --attribute speaker needs none.")
    classes, columns = (split_commas(options.get(key, ())) for key in ("classes", "columns"))
    where = () if options.get("shadow_corpus") else split_commas(options.get("where", ()))
    labeling, known, left_out = read_labels(
        labels, attribute and column_name(attribute), classes, columns, where
    )
    config = AuditConfig(**given | {"attribute": labeling.attribute, "classes": labeling.classes})
    _check_options(config, record, trainer)
    prepare_process(config.threads)
    attacks = stored_attacks(record.attacks, config.attack)
    check_attacks(config.attribute, attacks.members)
    caps = (None, None) if config.shadow_corpus else (config.max_per_class, config.max_per_speaker)
    heard = sort_replies(capture, attacks.featurizers, known, left_out, *caps, config.seed)
    _check_speakers(heard, config, labels)

    indices = np.array([config.classes.index(label) for label in heard.labels])
    split = splits.k_fold(indices, np.array(heard.speakers), config.folds, config.seed)
    question = AttributeQuestion(labeling, indices, split, config.permutations, config.seed)
    rounds, facts = _among_themselves(heard), heard.facts(capture, attacks, config, command)
    in_store: dict[str, str] = {}
    if config.shadow_corpus:
        own = _for_shadows(config, config.shadow_corpus, list(attacks.members), trainer, is_known)
        shadows = ShadowTrainer(own, trainer, progress, record.sends)
        question, rounds = _with_shadows(question, heard, capture, shadows, facts["skipped"])
        facts["incidents"] |= count_by_class(
            ("not used", s.label) for s in facts["skipped"] for _ in range(s.count)
        )
        facts["doubts"].append("its shadows come from another corpus than the targets")
        in_store = dict(zip(attacks.featurizers, shadows.audit.attacks.featurizers, strict=True))

    def load(keys: Sequence[str], id_: str) -> Features:
        paths = [
            capture.features_path(key, id_)
            if key.startswith("round-")
            else Store().features_path(key, in_store[id_])
            for key in keys
        ]
        return attacks.load(paths, id_)

    answer = ask(question, attacks, {ADAPTIVE: rounds}, load, capture.layout(), facts["doubts"])
    result, predictions = conclude(question, answer, heard.speakers, **facts)
    write_report(config.out, result, predictions)
    return result


def _check_options(config: AuditConfig, record: RunRecord, trainer: str | None) -> None:
    problems = Problems()
    with problems.gather():
        check_writable(config.out, "The output folder")
    if config.shadow_corpus and config.changed("folds"):
        problems.add("With a shadow corpus there is nothing to split: leave --folds out.")
    if not config.shadow_corpus:
        idle = config.changed(*_RECIPE, "defense", "device")
        # The text is spelled out by the model's tokenizer.
        if config.attribute != TEXT:
            idle += config.changed("language")
            idle += ["--model"] if config.model != (record.model or NOT_GIVEN) else []
        idle += ["--trainer"] if trainer else []
        if idle:
            problems.add(
                f"Nothing is trained without --shadow-corpus, so leave out {listing(idle)}."
            )
    problems.raise_any()


def _for_shadows(
    config: AuditConfig, corpus: str, attacks: Sequence[str], trainer: str | None, is_known: bool
) -> Audit[AttributeQuestion]:
    if not (is_known or trainer):
        raise InputError("Shadows need the network, so give --model, or --trainer with your code.")
    columns = config.columns if takes_columns(corpus) else ()
    own = config.but(corpus=corpus, shadow_corpus=None, attack=attacks, columns=columns)
    return prepare_attribute(
        with_trainer(own) if trainer else own, None if is_known else OpaqueModel()
    )


def _check_speakers(heard: Heard, config: AuditConfig, labels: Path) -> None:
    needed = 1 if config.shadow_corpus else 2
    if heard.failed and not heard.used and not heard.unlabeled:
        first = heard.failed[0]
        raise InputError(f"No reply was captured. The first, {first.path}: {first.reason}.")
    skipped = [*heard.failed, *heard.unlabeled]
    cause = "".join(f" Not used: {s.path}: {s.reason}." for s in skipped[:1])
    if scarce := [name for name in config.classes if heard.labels.count(name) < needed]:
        raise InputError(
            f"Too few speakers: {scarce[0]!r} has {heard.labels.count(scarce[0])} with a captured "
            f"update, and needs {needed}. {labels} must use the ids that identify= gave.{cause}"
        )


def _among_themselves(heard: Heard) -> list[Observations]:
    """Round by round where everyone was in each, and otherwise all rounds as one."""
    rounds = list(heard.rounds.values())
    if any(len(dict(pairs)) < len(heard.speakers) for pairs in rounds):
        rounds = [[pair for pairs in rounds for pair in pairs]]
    return [Observations(pairs, [pairs]) for pairs in rounds]


def _with_shadows(
    question: AttributeQuestion,
    heard: Heard,
    capture: Capture,
    shadows: ShadowTrainer,
    skipped: list[Skipped],
) -> tuple[AttributeQuestion, list[Observations]]:
    """Shadows are trained anew from each round's W_g. What is left out is added to `skipped`."""
    audit, first = shadows.audit, len(heard.speakers)
    plan, read = audit.plan, capture.layout()
    absent = {
        index: "this speaker is a target, so not a shadow"
        for index, sample in enumerate(plan.samples)
        if speaker_key(sample.speaker) in heard.speakers
    }
    keys = {}
    for number in heard.rounds:
        reader = shadows.reader(capture.global_weights(number))
        samples = [index for index in range(len(plan.samples)) if index not in absent]
        keys[number] = shadows.train(reader, samples, read)[1]
        absent |= shadows.failures
    skipped += plan.skipped
    for index, reason in absent.items():
        label = audit.question.group_of(index)
        skipped += [Skipped(u.name, reason, label) for u in plan.samples[index].utterances]
    labels = np.concatenate([question.labels, audit.question.labels])
    speakers = np.concatenate([question.split.speakers, plan.split.speakers])
    split = splits.given_sides(speakers, np.arange(len(labels)) < first)
    rounds = [
        Observations(
            rows,
            [[(first + s, key) for s, key in keys[n].items() if s not in absent]],
            like_targets=False,
        )
        for n, rows in heard.rounds.items()
    ]
    split = split.without([first + i for i in absent])
    return replace(question, labels=labels, split=split), rounds
