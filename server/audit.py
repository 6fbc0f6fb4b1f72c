"""One audit, from its plan to the files in its output folder."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from attacks.catalog import LINEAR
from attacks.fitting import Observations, fit_plain
from fedasr.errors import Skipped
from fedasr.hardware.machine import serial_operations
from fedasr.options.audit import TEXT
from fedasr.progress import Progress
from fedasr.questions.attribute import AttributeQuestion, baseline_features
from fedasr.questions.confounds import confound_warnings, count_by_class
from fedasr.questions.speaker import SpeakerQuestion
from fedasr.questions.text import TextQuestion
from fedasr.report.output import write_report
from fedasr.report.tables import Table
from fedasr.report.wording import FAILED, FAINT, LOST_TO_ROUNDING, command_line
from fedasr.results.findings import ADAPTIVE, Findings, Result
from fedasr.storage.store import Store
from server.ceiling import Limits, find_limits
from server.findings import (
    LEAST_MOVED,
    WITHOUT_LINEAR,
    ask_store,
    conclude,
    load_stored,
    loss_doubts,
)
from server.inbox import Engine
from server.preparation import Audit
from server.rounds import Received, run_rounds
from server.speech_findings import conclude_speaker, conclude_text


def run_audit(audit: Audit, engine: Engine, progress: Progress) -> Findings:
    # MODEL and CHANNEL: each speaker fine-tunes W_g, and the attacks' features of what reaches
    # the server go to the store.
    received = run_rounds(audit, engine, progress)
    question = audit.question.without(received.failures)
    limits = find_limits(audit, received, engine, question.chance, progress)
    facts = _facts(audit, received, limits)

    # Attacks: they see only those features, and are fitted on the shadows.
    # QUESTION: it holds the truth, and scores the attacks against it.
    attacks, seen = audit.attacks, received.observations()
    load = partial(load_stored, attacks)
    result: Findings
    if isinstance(question, TextQuestion):
        result, predictions = conclude_text(question, attacks, seen[ADAPTIVE], load, **facts)
    elif isinstance(question, SpeakerQuestion):
        baselines = {
            k: v for k, v in _baselines(audit, received).items() if k in ("duration", "audio")
        }
        result, predictions = conclude_speaker(
            question, attacks, seen, load, audit.model.layout, baselines, **facts
        )
    else:
        result, predictions = _conclude_attribute(audit, received, seen, question, facts, progress)

    # result.json, report.html
    write_report(audit.config.out, result, predictions)
    return result


@serial_operations()
def _conclude_attribute(
    audit: Audit,
    received: Received,
    seen: Mapping[str, Sequence[Observations]],
    question: AttributeQuestion,
    facts: dict[str, Any],
    progress: Progress,
) -> tuple[Result, Table]:
    layout, doubts = audit.model.layout, facts["doubts"]
    answer = ask_store(question, audit.attacks, seen, layout, doubts, facts["bound"], progress)
    samples = enumerate(audit.plan.samples)
    labeled = [(u, question.group_of(i)) for i, sample in samples for u in sample.utterances]
    baselines = {
        name: question.score_alone(fit_plain(question.split, values))
        for name, values in _baselines(audit, received).items()
    }
    facts = facts | {"warnings": [*facts["warnings"], *confound_warnings(labeled)]}
    result, predictions = conclude(question, answer, baselines=baselines, **facts)
    if audit.channel.cohort > 1 and audit.config.rounds == 1:
        cohorts = [received.targets[0][sample] for sample in question.split.targets]
        scores = np.array(answer.scores[result.best.shadows][result.best_attack])
        result.makeup_correlation = question.makeup_correlation(cohorts, scores)
    return result, predictions


def _baselines(audit: Audit, received: Received) -> dict[str, np.ndarray]:
    store, keys = Store(), received.shadows[ADAPTIVE][0][0] | received.targets[0]
    notes = [store.notes(keys[sample]) for sample in range(len(audit.plan.samples))]
    return baseline_features(audit.plan.samples, [(n.loss or 0) if n else 1 for n in notes])


def _facts(audit: Audit, received: Received, limits: Limits) -> dict[str, Any]:
    """What a result says of the run, whatever the question."""
    config, plan, group_of = audit.config, audit.plan, audit.question.group_of
    failed = [
        Skipped(utterance.name, f"the client failed: {reason}", group_of(sample))
        for sample, reason in received.failures.items()
        for utterance in plan.samples[sample].utterances
    ]
    cut = [i for i, sample in enumerate(plan.samples) for u in sample.utterances if u.cut]
    faint = _faint(audit, received)
    incidents = [
        *(
            ("skipped before training", skip.label)
            for skip in plan.skipped
            for _ in range(skip.count)
        ),
        *(("the client failed", skip.label) for skip in failed),
        *(("cut to the model's length", group_of(sample)) for sample in cut),
        *((LOST_TO_ROUNDING, group_of(sample)) for sample in faint),
    ]
    return {
        "sources": ["; ".join(u.name for u in sample.utterances) for sample in plan.samples],
        "warnings": [*limits.warnings, *plan.notes, *config.notes],
        "bound": limits.bound,
        "guarantee": limits.guarantee,
        "ceiling": limits.ceiling,
        "doubts": list(_doubts(audit, received, len(faint))),
        "skipped": plan.skipped + failed,
        "incidents": count_by_class(incidents),
        "synthetic": plan.synthetic,
        "config": config.model_dump(mode="json") | {"lr": config.recipe.lr},
        "command": command_line(["fedasr", "audit"], config.model_dump(exclude_defaults=True)),
        "model_hash": received.weights_hash,
        "device": received.hardware.device,
        "precision": received.hardware.precision,
        "run": received.run,
    }


def _doubts(audit: Audit, received: Received, faint: int) -> Iterator[str]:
    """Why a failure of every attack would not show that nothing leaks."""
    config, targets = audit.config, set(audit.plan.split.targets)
    if config.shadow_recipe != config.recipe:
        yield "its shadows were trained with another recipe than the targets"
    if config.shadow_corpus:
        yield "its shadows come from another corpus than the targets"
    if audit.is_obscured and config.attribute == TEXT:
        yield "the updates are noisy or averaged, and no attack on the text is built for that"
    elif audit.is_obscured and LINEAR not in audit.attacks.members:
        yield WITHOUT_LINEAR
    yield from loss_doubts(len(targets & set(received.failures)), len(targets), FAILED)
    yield from loss_doubts(faint, len(audit.plan.samples), FAINT)


def _faint(audit: Audit, received: Received) -> set[int]:
    """The samples whose update hardly moved. Noise would hide that."""
    store, least = Store(), LEAST_MOVED * audit.noise_free.encoding.fraction
    pairs = {*received.targets[0].items(), *received.clearest.items()}
    return {sample for sample, key in pairs if (notes := store.notes(key)) and notes.moved < least}
