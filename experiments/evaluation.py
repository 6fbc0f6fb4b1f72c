"""The verdict on what a live adversary captured in a user's own app."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from attacks.archive import Archive, Entry
from attacks.catalog import stored_attacks
from attacks.reader import Reader
from fedasr.config import AuditConfig, split_commas
from fedasr.corpora.records import Skipped
from fedasr.corpora.values import column_name
from fedasr.errors import InputError
from fedasr.evaluation.confounds import count_by_class
from fedasr.features import Features, load_features
from fedasr.files import check_writable
from fedasr.models.weights import hash_weights
from fedasr.planning import splits
from fedasr.planning.label_file import read_labels, speaker_key
from fedasr.report.output import write_audit
from fedasr.report.wording import command_line
from fedasr.result import Result
from fedasr.store import Store
from server.audit import LEAST_MOVED, LOST_TO_ROUNDING, failure_doubts
from server.contenders import Evidence
from server.judgment import Case, judge_case
from server.preparation import prepare
from server.shadows import ShadowTrainer
from server.status import Progress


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
    capture: Path, labels: Path, trainer: str | None, options: Mapping[str, Any], progress: Progress
) -> Result:
    """Without a shadow corpus, the captured speakers are each other's shadows."""
    archive = Archive.latest(capture)
    record, attribute = archive.record(), options.get("attribute")
    classes, columns = (split_commas(options.get(key, ())) for key in ("classes", "columns"))
    labeling, known = read_labels(labels, attribute and column_name(attribute), classes, columns)
    given = {"model": record.model, "out": capture, **options, "attribute": labeling.attribute}
    config = AuditConfig(**given | {"corpus": labels, "classes": labeling.classes})
    check_writable(config.out, "The output folder")
    if trainer and not config.shadow_corpus:
        raise InputError("--trainer trains shadows, so it needs --shadow-corpus.")
    heard = _heard(archive.entries(), known)
    _check_speakers(heard, config, labels)

    def load(keys: Sequence[str], featurizer: str) -> Features:
        holders = [archive if key.startswith("round-") else Store() for key in keys]
        return load_features(
            [h.features_path(k, featurizer) for h, k in zip(holders, keys, strict=True)]
        )

    indices = np.array([config.classes.index(label) for label in heard.labels])
    design = splits.k_fold(indices, np.array(heard.speakers), config.folds, config.seed)
    failed = sum(skip.label is not None for skip in heard.skipped)
    used = sum(map(len, heard.rounds.values()))
    case = Case(
        design=design,
        classes=config.classes,
        sources=heard.speakers,
        arsenal=stored_attacks(record.attacks, config.attack),
        load=load,
        evidence=_among_themselves(heard),
        permutations=config.permutations,
        seed=config.seed,
        doubts=failure_doubts(failed, failed + used),
    )
    skipped = list(heard.skipped)
    if config.shadow_corpus:
        case = _with_shadows(case, heard, archive, config, trainer, skipped, progress)
    incidents = [("not used", skip.label) for skip in skipped]
    flags = {"labels": labels, **({"trainer": trainer} if trainer else {}), **options}
    result, predictions = judge_case(
        case,
        warnings=[f"The run is {archive.folder}. Its audio is not known, so it has no baselines."],
        attribute=config.attribute,
        skipped=skipped,
        incidents=count_by_class(incidents + [(LOST_TO_ROUNDING, label) for label in heard.faint]),
        config=config.model_dump(mode="json"),
        command=command_line(["fedasr", "evaluate", str(archive.folder)], flags),
        model_hash=hash_weights(archive.global_weights(min(heard.rounds))),
    )
    write_audit(config.out, result, predictions)
    return result


def _heard(entries: Mapping[str, Entry], known: Mapping[str, str | None]) -> _Heard:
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
        heard.faint.extend([label] * ((entry.moved or 0) < LEAST_MOVED))
    return heard


def _check_speakers(heard: _Heard, config: AuditConfig, labels: Path) -> None:
    needed = 1 if config.shadow_corpus else 2
    cause = "".join(f" Not used: {s.path}: {s.reason}." for s in heard.skipped[:1])
    if scarce := [name for name in config.classes if heard.labels.count(name) < needed]:
        raise InputError(
            f"Too few speakers: {scarce[0]!r} has {heard.labels.count(scarce[0])} with a captured "
            f"update, and needs {needed}. {labels} must use the ids that identify= gave.{cause}"
        )


def _among_themselves(heard: _Heard) -> list[Evidence]:
    """Round by round where everyone was in each, and otherwise all rounds as one."""
    rounds = list(heard.rounds.values())
    if any(len(dict(pairs)) < len(heard.speakers) for pairs in rounds):
        rounds = [[pair for pairs in rounds for pair in pairs]]
    return [Evidence(pairs, pairs) for pairs in rounds]


def _with_shadows(
    case: Case,
    heard: _Heard,
    archive: Archive,
    config: AuditConfig,
    trainer: str | None,
    skipped: list[Skipped],
    progress: Progress,
) -> Case:
    """Shadows are trained anew from each round's W_g. What is left out is added to `skipped`."""
    attacks = list(case.arsenal.members)
    prepared = prepare(config.but(corpus=config.shadow_corpus, shadow_corpus=None, attack=attacks))
    plan, first = prepared.plan, len(heard.speakers)
    shadows, front_end = ShadowTrainer(prepared, trainer, progress), archive.record().front_end
    absent = {
        index: "this speaker is a target, so not a shadow"
        for index, sample in enumerate(plan.samples)
        if speaker_key(sample.speaker) in heard.speakers
    }
    keys = {}
    for number in heard.rounds:
        reader = Reader(prepared.checkpoint.layout, archive.global_weights(number))
        samples = [index for index in range(len(plan.samples)) if index not in absent]
        keys[number] = shadows.train(reader, samples, frozenset(front_end))[1]
        absent |= shadows.failures
    skipped += plan.skipped
    for index, reason in absent.items():
        skipped += [
            Skipped(str(c.utterance.path), reason, c.label) for c in plan.samples[index].clips
        ]
    labels = np.concatenate([case.design.labels, plan.design.labels])
    speakers = np.concatenate([case.design.speakers, plan.design.speakers])
    design = splits.given_sides(labels, speakers, np.arange(len(labels)) < first)
    return replace(
        case,
        design=design.without([first + index for index in absent]),
        evidence=[
            Evidence(
                pairs, [(first + s, key) for s, key in keys[number].items() if s not in absent]
            )
            for number, pairs in heard.rounds.items()
        ],
        doubts=[*case.doubts, "its shadows come from another corpus than the targets"],
    )
