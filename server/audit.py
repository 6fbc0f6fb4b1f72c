"""One audit, from a prepared plan to the files in its output folder."""

from collections.abc import Iterator, Sequence

import numpy as np

from fedasr.corpora.records import Skipped
from fedasr.errors import AuditError, counted
from fedasr.evaluation.confounds import confound_warnings, count_by_class
from fedasr.planning.splits import Design
from fedasr.report.output import write_audit
from fedasr.report.wording import command_line
from fedasr.result import Result, Run
from fedasr.store import Receipt, Store
from server.baselines import baselines
from server.collection import Collection, Collector, Keys
from server.contenders import Evidence
from server.jobs import Engine
from server.judgment import Case, judge_case
from server.preparation import Prepared
from server.status import Progress

_MOST_FAILURES = 0.1
"""The share of failed targets past which the rest no longer stand for the corpus."""
LEAST_MOVED = 0.1
LOST_TO_ROUNDING = "update zero, or mostly lost to rounding"


def run_audit(prepared: Prepared, engine: Engine, progress: Progress) -> Result:
    config, plan, store = prepared.config, prepared.plan, Store()
    collection = Collector(prepared, engine, progress).collect()
    failures = _failures_by_sample(collection)
    design = _without(plan.design, failures)
    first = collection.rounds[0]
    receipts = {s: store.receipt(key) for s, key in (first.shadows | first.targets).items()}
    losses = [
        (receipt.loss or 0) if (receipt := receipts.get(s)) else 1 for s in range(len(plan.samples))
    ]

    def evidence(targets: Keys, *shadows: Keys) -> Evidence:
        return Evidence(
            *([p for p in keys.items() if p[0] not in failures] for keys in (targets, *shadows))
        )

    stale = collection.stale_shadows
    case = Case(
        design=design,
        classes=plan.classes,
        sources=["; ".join(str(c.utterance.path) for c in s.clips) for s in plan.samples],
        arsenal=prepared.arsenal,
        load=store.features,
        evidence=[evidence(r.targets, r.shadows, r.single_shadows) for r in collection.rounds],
        stale_evidence=[evidence(r.targets, stale) for r in collection.rounds if stale],
        baselines=baselines(design, plan.samples, losses),
        doubts=list(_doubts(prepared, design)),
        permutations=config.permutations,
        seed=config.seed,
        is_stored=True,
    )
    failed = [
        Skipped(str(clip.utterance.path), f"the client failed: {reason}", clip.label)
        for sample, reason in failures.items()
        for clip in plan.samples[sample].clips
    ]
    clips = [clip for sample in plan.samples for clip in sample.clips]
    result, predictions = judge_case(
        case,
        warnings=[*confound_warnings(clips), *plan.notes],
        attribute=config.attribute,
        skipped=plan.skipped + failed,
        incidents=count_by_class(_incidents(prepared, failed, receipts)),
        synthetic=plan.synthetic,
        config=config.model_dump(mode="json") | {"lr": config.recipe.lr},
        command=command_line(["fedasr", "audit"], config.model_dump(exclude_defaults=True)),
        model_hash=collection.weights_hash,
        device=collection.hardware.device,
        precision=collection.hardware.precision,
        run=Run(
            trained=len(collection.trained) - len(collection.failures),
            stored=len(collection.stored),
            failed=len(collection.failures),
            aggregate_hash=collection.aggregate_hash,
        ),
    )
    if config.cohort > 1 and config.rounds == 1:
        cohorts = [first.targets[sample] for sample in design.targets]
        scores = predictions.scores[result.best_attack]
        result.makeup_correlation = _makeup_correlation(design, cohorts, scores)
    write_audit(config.out, result, predictions)
    return result


def failure_doubts(failed: int, asked: int) -> list[str]:
    return (
        [f"{failed / asked:.0%} of the clients failed"] if failed > _MOST_FAILURES * asked else []
    )


def _failures_by_sample(collection: Collection) -> dict[int, str]:
    used = [keys for r in collection.rounds for keys in (r.targets, r.shadows, r.single_shadows)]
    return {
        sample: collection.failures[key]
        for keys in [*used, collection.stale_shadows]
        for sample, key in keys.items()
        if key in collection.failures
    }


def _without(design: Design, failures: dict[int, str]) -> Design:
    left = design.without(list(failures))
    if flaw := left.flaw():
        cause = f"The first: {next(iter(failures.values()))}."
        if len(failures) == len(design.labels):
            raise AuditError(f"Every client failed. {cause}")
        raise AuditError(f"{counted(len(failures), 'client')} failed, and now {flaw}. {cause}")
    return left


def _doubts(prepared: Prepared, design: Design) -> Iterator[str]:
    config = prepared.config
    if config.shadow_recipe != config.recipe:
        yield "its shadows were trained with another recipe than the targets"
    if config.shadow_corpus:
        yield "its shadows come from another corpus than the targets"
    planned = len(prepared.plan.design.targets)
    yield from failure_doubts(planned - len(design.targets), planned)


def _incidents(
    prepared: Prepared, failed: Sequence[Skipped], receipts: dict[int, Receipt | None]
) -> Iterator[tuple[str, str | None]]:
    plan, least = prepared.plan, LEAST_MOVED * prepared.defenses.encoding.fraction
    yield from (("skipped before training", skip.label) for skip in plan.skipped)
    yield from (("the client failed", skip.label) for skip in failed)
    for index, sample in enumerate(plan.samples):
        yield from (("cut to the model's length", c.label) for c in sample.clips if c.cut)
        if (receipt := receipts.get(index)) and receipt.moved < least:
            yield LOST_TO_ROUNDING, sample.label


def _makeup_correlation(design: Design, cohorts: Sequence[str], scores: np.ndarray) -> float | None:
    """Across cohorts and classes: does a higher score go with a larger share?"""
    one_hot = np.eye(design.n_classes)[design.labels[design.targets]]
    members = [np.equal(cohorts, cohort) for cohort in dict.fromkeys(cohorts)]
    shares, guesses = (np.stack([v[m].mean(0) for m in members]) for v in (one_hot, scores))
    shares, guesses = shares - shares.mean(0), guesses - guesses.mean(0)
    scale = np.linalg.norm(shares) * np.linalg.norm(guesses)
    return float(np.sum(shares * guesses) / scale) if scale else None
