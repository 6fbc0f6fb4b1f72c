"""A comparison: an audit and a federated training for each defense."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from experiments.api import run_audits
from experiments.comparison.candidates import (
    UNDEFENDED,
    Candidate,
    cheapest,
    conclusion,
    meets_limit,
    parse_candidates,
)
from experiments.comparison.utility import Trainer, TrainingOutcome, UtilitySplit, split_for_utility
from experiments.study_options import CompareConfig
from fedasr.channel import Channel
from fedasr.corpora.reading import check_columns
from fedasr.defenses.privacy import DistributedDp
from fedasr.defenses.specs import parse_channel
from fedasr.errors import InputError, Problems
from fedasr.files import check_writable, folder_name
from fedasr.progress import Progress
from fedasr.questions.attribute import AttributeQuestion
from fedasr.report.comparison_page import comparison_page
from fedasr.report.output import write_result
from fedasr.report.wording import command_line
from fedasr.result import Comparison, DefenseResult, Wer, pareto_front
from fedasr.statistics.verdict import overall
from fedasr.statistics.wer import WordErrors
from server.preparation import Audit
from server.request import prepare_request
from server.rounds import train_together


@dataclass(frozen=True)
class _Arm:
    candidate: Candidate
    channel: Channel
    audits: list[Audit]

    @property
    def model(self) -> str:
        return self.audits[0].config.model


def compare_defenses(
    config: CompareConfig, specs: Sequence[str], progress: Progress, say: Callable[[str], None]
) -> Comparison:
    problems = Problems()
    with problems.gather():
        check_writable(config.out, "The output folder")
    with problems.gather():
        check_columns(config.columns, [*config.corpora, config.utility_corpus])
    with problems.gather():
        candidates = parse_candidates(specs)
    with problems.gather():
        plain = prepare_request(config.audit())
    problems.raise_any()
    split = split_for_utility(config, [config.model, *filter(None, (c.model for c in candidates))])
    updates = max(split.updates, *(audit.updates_a_speaker for audit in plain.audits))
    arms = []
    defended = [c for c in candidates if replace(c, spec=UNDEFENDED.spec) != UNDEFENDED]
    for candidate in [UNDEFENDED, *defended]:
        with problems.gather():
            arms.append(_arm(config, candidate, updates))
    problems.raise_any()

    if config.engine == "local":
        say("Training for the audits.")
        train_together([audit for arm in arms for audit in arm.audits], progress)
    measured = []
    for arm in arms:
        say(f"Auditing and pricing: {arm.candidate.spec}")
        audits = {a.config.attribute: run_audits(a.config, [a], progress)[0] for a in arm.audits}
        measured.append((audits, Trainer(config, arm.model, arm.channel, split).tuned(progress)))
    untrained = Trainer(config, config.model, Channel(), split).untrained()

    comparison = _summary(config, specs, split, arms, measured, untrained)
    comparison.warnings += [f"Not tested: {n}. {why}" for n, why in plain.not_tested.items()]
    if len(arms) == len(candidates):
        comparison.defenses.insert(0, comparison.undefended)
    write_result(config.out, comparison)
    comparison_page(comparison).write(config.out)
    return comparison


def _arm(config: CompareConfig, candidate: Candidate, updates: int) -> _Arm:
    """The audit and the training get the same noise: enough for the one with more updates."""
    channel = parse_channel(candidate.channel, updates=updates, cohort=1)
    if isinstance(channel.privacy, DistributedDp) and config.clients_per_round < channel.cohort:
        raise InputError(f"{candidate.spec} needs --clients-per-round {channel.cohort} or more.")
    audit = config.audit(
        defense=channel.spec,
        cohort=channel.cohort,
        model=candidate.model or config.model,
        stale_model=candidate.model and config.model,
        out=config.out / "audits" / folder_name(candidate.spec),
    )
    audits = prepare_request(audit).audits
    if channel.on("model").stages:
        # Whether it fits the model shows only here, and has to show before any training.
        audits[0].global_model()
    return _Arm(candidate, channel, audits)


def _summary(
    config: CompareConfig,
    specs: Sequence[str],
    split: UtilitySplit,
    arms: Sequence[_Arm],
    measured: Sequence[tuple[dict[str, Any], TrainingOutcome]],
    untrained: WordErrors,
) -> Comparison:
    reference, groups = measured[0][1].test, _groups(arms[0].audits, split)
    results = [
        _result(arm, audits, trained, reference, groups, config.limit)
        for arm, (audits, trained) in zip(arms, measured, strict=True)
    ]
    front = pareto_front([(result.wer, result.leakage) for result in results])
    for result, on_front in zip(results, front, strict=True):
        result.on_front = on_front
    eligible = {r.spec: m[1].test for r, m in zip(results, measured, strict=True) if r.meets_limit}
    winners, warnings = cheapest(eligible), list(split.warnings)
    if untrained.interval(minus=reference)[0] <= 0:
        warnings.append(
            "Undefended training does not clearly lower the WER here, so any defense may look "
            "free. Try more --training-rounds, other --server-rates or another --utility-corpus."
        )
    synthetic = any(audit.synthetic for audit in results[0].audits.values())
    options = config.model_dump(exclude_defaults=True)
    return Comparison(
        headline=conclusion(winners, results, untrained.rate, config.limit)
        + (" The voices are synthetic." if synthetic else ""),
        limit=config.limit,
        cheapest=winners,
        defenses=results[1:],
        undefended=results[0],
        untrained=_wer(untrained, reference),
        untrained_by_class=_by_class(untrained, reference, groups),
        test_speakers=len(set(reference.speakers)),
        test_words=sum(reference.words),
        warnings=warnings,
        config=config.model_dump(mode="json"),
        command=command_line(
            ["fedasr", "compare"], options, *({"defense": spec} for spec in specs)
        ),
    )


def _result(
    arm: _Arm,
    audits: dict[str, Any],
    trained: TrainingOutcome,
    reference: WordErrors,
    groups: Mapping[str, list[int]],
    limit: float,
) -> DefenseResult:
    holds = all(audit.guarantee for audit in audits.values())
    guarantee = arm.channel.guarantee if holds else None
    return DefenseResult(
        spec=arm.candidate.spec,
        verdict=overall([audit.verdict for audit in audits.values()]),
        attacks=next(iter(audits.values())).attacks,
        audits=audits,
        wer=trained.test.rate,
        wer_detail=_wer(trained.test, reference),
        wer_by_class=_by_class(trained.test, reference, groups),
        server_rate=trained.server_rate,
        validation_wer=trained.validation,
        failed_updates=trained.failed_updates,
        bytes_sent=arm.channel.encoding.size(trained.values_sent),
        epsilon=guarantee.epsilon if guarantee else None,
        delta=guarantee.delta if guarantee else None,
        ideal=arm.channel.cohort > 1,
        meets_limit=meets_limit(audits.values(), limit),
    )


def _groups(audits: Sequence[Audit], split: UtilitySplit) -> dict[str, list[int]]:
    """The test utterances of each audited class, as far as their corpus has those labels."""
    groups = defaultdict(list)
    for labeling in (
        a.question.labeling for a in audits if isinstance(a.question, AttributeQuestion)
    ):
        for row, utterance in enumerate(split.test):
            if label := labeling.label(utterance.attributes):
                groups[f"{labeling.attribute}: {label}"].append(row)
    return dict(sorted(groups.items()))


def _by_class(
    errors: WordErrors, reference: WordErrors, groups: Mapping[str, list[int]]
) -> dict[str, Wer]:
    return {name: _wer(errors.of(rows), reference.of(rows)) for name, rows in groups.items()}


def _wer(errors: WordErrors, reference: WordErrors) -> Wer:
    return Wer(value=errors.rate, ci95=errors.interval(), change_ci95=errors.interval(reference))
