"""One audit, from its plan to the files in its output folder."""

from collections.abc import Iterator

import numpy as np

from attacks.catalog import LINEAR
from attacks.fitting import fit_plain
from fedasr.errors import Skipped
from fedasr.progress import Progress
from fedasr.questions.attribute import Answer, AttributeQuestion, baseline_features
from fedasr.report.output import write_audit
from fedasr.report.tables import Table
from fedasr.report.wording import FAILED, FAINT, LOST_TO_ROUNDING, command_line
from fedasr.result import ADAPTIVE, Result
from fedasr.statistics.confounds import confound_warnings, count_by_class
from fedasr.store import Store
from fedasr.training.hardware import serial_operations
from server.ceiling import Limits, find_limits
from server.findings import LEAST_MOVED, WITHOUT_LINEAR, ask_store, conclude, loss_doubts
from server.inbox import Engine
from server.preparation import Audit
from server.rounds import Received, run_rounds


def run_audit(audit: Audit, engine: Engine, progress: Progress) -> Result:
    # MODEL and CHANNEL: each speaker fine-tunes W_g, and the attacks' features of what reaches
    # the server go to the store.
    received = run_rounds(audit, engine, progress)
    question = audit.question.without(received.failures)
    limits = find_limits(audit, received, engine, question.chance)

    # Attacks: they see only those features, and are fitted on the shadows.
    # QUESTION: it holds the truth, and scores the attacks against it.
    seen, doubts = received.observations(), list(_doubts(audit, received))
    answer = ask_store(question, audit.attacks, seen, audit.model.layout, doubts, limits.bound)

    # result.json, report.html
    result, predictions = _write_up(audit, received, question, answer, limits, doubts)
    write_audit(audit.config.out, result, predictions)
    return result


def _doubts(audit: Audit, received: Received) -> Iterator[str]:
    """Why a failure of every attack would not show that nothing leaks."""
    config, targets = audit.config, set(audit.plan.split.targets)
    if config.shadow_recipe != config.recipe:
        yield "its shadows were trained with another recipe than the targets"
    if config.shadow_corpus:
        yield "its shadows come from another corpus than the targets"
    if audit.is_obscured and LINEAR not in audit.attacks.members:
        yield WITHOUT_LINEAR
    yield from loss_doubts(len(targets & set(received.failures)), len(targets), FAILED)
    yield from loss_doubts(len(_faint(audit, received)), len(audit.plan.samples), FAINT)


def _faint(audit: Audit, received: Received) -> set[int]:
    """The samples whose update hardly moved. Noise would hide that."""
    store, least = Store(), LEAST_MOVED * audit.noise_free.encoding.fraction
    pairs = {*received.targets[0].items(), *received.clearest.items()}
    return {sample for sample, key in pairs if (notes := store.notes(key)) and notes.moved < least}


@serial_operations()
def _write_up(
    audit: Audit,
    received: Received,
    question: AttributeQuestion,
    answer: Answer,
    limits: Limits,
    doubts: list[str],
) -> tuple[Result, Table]:
    config, plan, store = audit.config, audit.plan, Store()
    keys = received.shadows[ADAPTIVE][0][0] | received.targets[0]
    notes = [store.notes(keys[sample]) for sample in range(len(plan.samples))]
    features = baseline_features(plan.samples, [(n.loss or 0) if n else 1 for n in notes])
    labeled = [(u, question.group_of(i)) for i, s in enumerate(plan.samples) for u in s.utterances]
    failed = [
        Skipped(str(utterance.path), f"the client failed: {reason}", question.group_of(sample))
        for sample, reason in received.failures.items()
        for utterance in plan.samples[sample].utterances
    ]
    incidents = [
        *(("skipped before training", skip.label) for skip in plan.skipped),
        *(("the client failed", skip.label) for skip in failed),
        *(("cut to the model's length", label) for utterance, label in labeled if utterance.cut),
        *((LOST_TO_ROUNDING, question.group_of(sample)) for sample in _faint(audit, received)),
    ]
    result, predictions = conclude(
        question,
        answer,
        sources=["; ".join(str(u.path) for u in sample.utterances) for sample in plan.samples],
        warnings=[*limits.warnings, *confound_warnings(labeled), *plan.notes, *config.notes],
        bound=limits.bound,
        guarantee=limits.guarantee,
        ceiling=limits.ceiling,
        baselines={
            n: question.score_alone(fit_plain(question.split, v)) for n, v in features.items()
        },
        doubts=doubts,
        skipped=plan.skipped + failed,
        incidents=count_by_class(incidents),
        synthetic=plan.synthetic,
        config=config.model_dump(mode="json") | {"lr": config.recipe.lr},
        command=command_line(["fedasr", "audit"], config.model_dump(exclude_defaults=True)),
        model_hash=received.weights_hash,
        device=received.hardware.device,
        precision=received.hardware.precision,
        run=received.run,
    )
    if audit.channel.cohort > 1 and config.rounds == 1:
        cohorts = [received.targets[0][sample] for sample in question.split.targets]
        scores = np.array(answer.scores[result.best.shadows][result.best_attack])
        result.makeup_correlation = question.makeup_correlation(cohorts, scores)
    return result, predictions
