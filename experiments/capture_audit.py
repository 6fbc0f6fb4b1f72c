"""The verdict on what a live adversary captured in a user's own app."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from attacks.catalog import stored_attacks
from attacks.fitting import Observations
from attacks.live.capture import Capture, CapturedReply
from attacks.live.replies import ReplyReader
from fedasr.config import AuditConfig, split_commas
from fedasr.corpora.values import column_name
from fedasr.errors import InputError, Skipped
from fedasr.features import Features, load_features
from fedasr.files import check_writable
from fedasr.models.layout import Layout
from fedasr.models.weights import hash_weights
from fedasr.progress import Progress
from fedasr.questions.attribute import AttributeQuestion
from fedasr.questions.labels import read_labels, speaker_key
from fedasr.report.output import write_audit
from fedasr.report.wording import command_line
from fedasr.result import Result
from fedasr.statistics import splits
from fedasr.statistics.confounds import count_by_class
from fedasr.store import Store
from server.findings import LEAST_MOVED, LOST_TO_ROUNDING, ask, conclude, failure_doubts
from server.preparation import prepare
from server.schedule import ADAPTIVE
from server.shadows import ShadowTrainer


@dataclass(frozen=True)
class _Heard:
    """The captured updates that have a label. Each speaker is one sample."""

    speakers: list[str]
    labels: list[str]
    rounds: dict[int, list[tuple[int, str]]]
    """Samples, each with the key of one of its updates."""
    skipped: list[Skipped]
    faint: list[str]
    """The class of each update that hardly moved."""


def evaluate_capture(
    folder: Path, labels: Path, trainer: str | None, options: Mapping[str, Any], progress: Progress
) -> Result:
    """Without a shadow corpus, the captured speakers are each other's shadows."""
    capture = Capture.latest(folder)
    record, attribute = capture.record(), options.get("attribute")
    classes, columns = (split_commas(options.get(key, ())) for key in ("classes", "columns"))
    labeling, known = read_labels(labels, attribute and column_name(attribute), classes, columns)
    given = {"model": record.model, "out": folder, **options, "attribute": labeling.attribute}
    config = AuditConfig(**given | {"corpus": labels, "classes": labeling.classes})
    check_writable(config.out, "The output folder")
    if trainer and not config.shadow_corpus:
        raise InputError("--trainer trains shadows, so it needs --shadow-corpus.")
    heard = _heard(capture.entries(), known)
    _check_speakers(heard, config, labels)

    def load(keys: Sequence[str], featurizer: str) -> Features:
        holders = [capture if key.startswith("round-") else Store() for key in keys]
        return load_features(
            [h.features_path(k, featurizer) for h, k in zip(holders, keys, strict=True)]
        )

    indices = np.array([config.classes.index(label) for label in heard.labels])
    split = splits.k_fold(indices, np.array(heard.speakers), config.folds, config.seed)
    question = AttributeQuestion(labeling, indices, split, config.permutations, config.seed)
    attacks, rounds = stored_attacks(record.attacks, config.attack), _among_themselves(heard)
    failed = sum(skip.label is not None for skip in heard.skipped)
    doubts = failure_doubts(failed, failed + sum(map(len, heard.rounds.values())))
    skipped = list(heard.skipped)
    if config.shadow_corpus:
        own = config.but(
            corpus=config.shadow_corpus, shadow_corpus=None, attack=list(attacks.members)
        )
        shadows = ShadowTrainer(prepare(own), trainer, progress)
        question, rounds = _with_shadows(question, heard, capture, shadows, skipped)
        doubts.append("its shadows come from another corpus than the targets")
    answer = ask(question, attacks, {ADAPTIVE: rounds}, load, Layout(), doubts)
    incidents = [("not used", skip.label) for skip in skipped]
    flags = {"labels": labels, **({"trainer": trainer} if trainer else {}), **options}
    result, predictions = conclude(
        question,
        answer,
        sources=heard.speakers,
        doubts=doubts,
        warnings=[f"The run is {capture.folder}. Its audio is not known, so it has no baselines."],
        skipped=skipped,
        incidents=count_by_class(incidents + [(LOST_TO_ROUNDING, label) for label in heard.faint]),
        config=config.model_dump(mode="json"),
        command=command_line(["fedasr", "evaluate", str(capture.folder)], flags),
        model_hash=hash_weights(capture.global_weights(min(heard.rounds))),
    )
    write_audit(config.out, result, predictions)
    return result


def _heard(entries: Mapping[str, CapturedReply], known: Mapping[str, str | None]) -> _Heard:
    heard = _Heard([], [], defaultdict(list), [], [])
    samples: dict[str, int] = {}
    for key, entry in entries.items():
        speaker = speaker_key(entry.id)
        label, where = known.get(speaker), f"{entry.id}, round {entry.round}"
        if entry.failure or label is None:
            heard.skipped.append(Skipped(where, entry.failure or "it has no label", label))
            continue
        if samples.setdefault(speaker, len(samples)) == len(heard.speakers):
            heard.speakers.append(speaker)
            heard.labels.append(label)
        heard.rounds[entry.round].append((samples[speaker], key))
        if (entry.moved or 0) < LEAST_MOVED:
            heard.faint.append(label)
    return heard


def _check_speakers(heard: _Heard, config: AuditConfig, labels: Path) -> None:
    needed = 1 if config.shadow_corpus else 2
    cause = "".join(f" Not used: {s.path}: {s.reason}." for s in heard.skipped[:1])
    if scarce := [name for name in config.classes if heard.labels.count(name) < needed]:
        raise InputError(
            f"Too few speakers: {scarce[0]!r} has {heard.labels.count(scarce[0])} with a captured "
            f"update, and needs {needed}. {labels} must use the ids that identify= gave.{cause}"
        )


def _among_themselves(heard: _Heard) -> list[Observations]:
    """Round by round where everyone was in each, and otherwise all rounds as one."""
    rounds = list(heard.rounds.values())
    if any(len(dict(pairs)) < len(heard.speakers) for pairs in rounds):
        rounds = [[pair for pairs in rounds for pair in pairs]]
    return [Observations(pairs, [pairs]) for pairs in rounds]


def _with_shadows(
    question: AttributeQuestion,
    heard: _Heard,
    capture: Capture,
    shadows: ShadowTrainer,
    skipped: list[Skipped],
) -> tuple[AttributeQuestion, list[Observations]]:
    """Shadows are trained anew from each round's W_g. What is left out is added to `skipped`."""
    audit, first, front_end = shadows.audit, len(heard.speakers), capture.record().front_end
    plan = audit.plan
    absent = {
        index: "this speaker is a target, so not a shadow"
        for index, sample in enumerate(plan.samples)
        if speaker_key(sample.speaker) in heard.speakers
    }
    keys = {}
    for number in heard.rounds:
        reader = ReplyReader(audit.model.layout, capture.global_weights(number))
        samples = [index for index in range(len(plan.samples)) if index not in absent]
        keys[number] = shadows.train(reader, samples, frozenset(front_end))[1]
        absent |= shadows.failures
    skipped += plan.skipped
    for index, reason in absent.items():
        label = audit.question.group_of(index)
        skipped += [Skipped(str(u.path), reason, label) for u in plan.samples[index].utterances]
    labels = np.concatenate([question.labels, audit.question.labels])
    speakers = np.concatenate([question.split.speakers, plan.split.speakers])
    split = splits.given_sides(speakers, np.arange(len(labels)) < first)
    rounds = [
        Observations(rows, [[(first + s, key) for s, key in keys[n].items() if s not in absent]])
        for n, rows in heard.rounds.items()
    ]
    split = split.without([first + i for i in absent])
    return replace(question, labels=labels, split=split), rounds
