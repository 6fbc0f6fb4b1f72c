"""A comparison: an audit and a federated training for each defense."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from attacks.servers.catalog import fakes_devices
from experiments.studies.compare.candidates import (
    UNDEFENDED,
    Candidate,
    cheapest,
    conclusion,
    meets_limit,
    parse_candidates,
)
from experiments.studies.pricing import (
    Measured,
    Pricing,
    Training,
    without_device_noise,
)
from fedasr.corpora.reading import check_columns
from fedasr.defenses.channel import Channel
from fedasr.defenses.deployment import ServerRule
from fedasr.defenses.privacy import DistributedDp
from fedasr.defenses.specs import parse_channel, with_sums_of
from fedasr.errors import InputError, Problems, counted, listing
from fedasr.models.layout import Layout
from fedasr.options.studies import CompareConfig
from fedasr.planning.held_out import (
    Turns,
    UtilitySplit,
    split_for_utility,
)
from fedasr.planning.plan import CheckedUtterance
from fedasr.plugins.objects import Choice
from fedasr.progress import staged
from fedasr.report.figures import pareto_front
from fedasr.report.output import write_report
from fedasr.results.comparison import Comparison, DefenseResult, Wer
from fedasr.statistics.wer import WordErrors
from fedasr.storage.files import check_output, folder_name
from server.audit.audit import run_audit
from server.audit.listener import train_together
from server.audit.preparation import Audit
from server.audit.request import prepare_request
from server.federation.runtime import Job, Runtime
from server.questions.attribute import AttributeQuestion


@dataclass(frozen=True)
class _Arm:
    candidate: Candidate
    channel: Channel
    """As it is priced. In a deployment, its sums are larger than those of its audits."""
    audits: list[Audit]

    @property
    def model(self) -> Choice:
        return self.audits[0].config.model


@dataclass(frozen=True)
class _Price:
    server_rate: float
    validation: dict[float, float]
    """The WER at each rate that was tried."""
    test: WordErrors
    failed_updates: int
    values_sent: int


def comparison_job(config: CompareConfig, runtime: Runtime) -> Job:
    problems = Problems()
    if odd := config.changed("cohort", "stale_model"):
        problems.add(
            f"In a comparison, each defense sets {listing(odd)}: write secure-agg:cohort=N or "
            "finetuned:model=DIR."
        )
    with problems.gather():
        check_output(config.out)
    with problems.gather():
        check_columns(config.columns, config.corpora)
    with problems.gather():
        candidates = parse_candidates(config.candidates)
    with problems.gather():
        deployment = config.deployment
    with problems.gather():
        plain = prepare_request(config.audit(), runtime.source)
    problems.raise_any()
    models = [candidate.model for candidate in candidates if candidate.model]
    split = split_for_utility(config.for_utility(), config.test_utterances, models)
    if config.clients_per_round > len(split.training):
        raise InputError(
            f"--clients-per-round can be {len(split.training)} at most here, as each is a speaker "
            "who really trains. To price larger rounds, give --devices and --per-round."
        )
    turns = split.turns(config.clients_per_round, config.utterances)
    updates = deployment.updates if deployment else turns.most_updates(config.training_rounds)
    updates = max(updates, *(audit.updates_a_speaker for audit in plain.audits))
    arms = []
    defended = [c for c in candidates if replace(c, spec=UNDEFENDED.spec) != UNDEFENDED]
    for candidate in [UNDEFENDED, *defended]:
        with problems.gather():
            arms.append(_arm(config, candidate, updates, plain.audits[0].model.layout, runtime))
    problems.raise_any()

    def run() -> list[Comparison]:
        # First, as a model that cannot decode has to show before any training.
        untrained = Pricing(config, runtime).untrained(split.test)
        runtime.say("Training for the audits.")
        train_together([audit for arm in arms for audit in arm.audits], runtime)
        measured = []
        for arm in arms:
            runtime.say(f"Auditing and pricing: {arm.candidate.spec}")
            audits = {audit.config.attribute: run_audit(audit, runtime) for audit in arm.audits}
            measured.append((audits, _price(config, arm, split, turns, runtime)))
        comparison = _summary(config, split, arms, measured, untrained)
        comparison.warnings += [f"Not tested: {n}. {why}" for n, why in plain.not_tested.items()]
        if len(arms) == len(candidates):
            comparison.defenses.insert(0, comparison.undefended)
        write_report(config.out, comparison)
        return [comparison]

    return Job(run, [config.out])


def _arm(
    config: CompareConfig, candidate: Candidate, updates: int, layout: Layout, runtime: Runtime
) -> _Arm:
    """The audit and the training get the same noise: enough for the one with more updates."""
    channel = audited = parse_channel(candidate.steps, updates=updates, cohort=1, layout=layout)
    if deployment := config.deployment:
        without_device_noise(channel)
        if channel.cohort > deployment.per_round:
            raise InputError(f"{candidate.spec} needs --per-round {channel.cohort} or more.")
        # A smaller sum gives each device a larger share, which would hide it from fake devices.
        if not fakes_devices(config.server):
            audited = with_sums_of(channel, min(channel.cohort, config.clients_per_round))
    elif isinstance(channel.privacy, DistributedDp) and config.clients_per_round < channel.cohort:
        raise InputError(
            f"{candidate.spec} needs --clients-per-round {channel.cohort} or more, or a deployment "
            "to be priced for: --devices and --per-round."
        )
    audit = config.audit(
        defense=audited.spec,
        cohort=audited.cohort,
        model=candidate.model or config.model,
        stale_model=candidate.model and config.model,
        out=config.out / "audits" / folder_name(candidate.spec),
    )
    audits = prepare_request(audit, runtime.source, audited).audits
    if channel.on("model").stages:
        # Whether it fits the model shows only here, and has to show before any training.
        audits[0].global_model()
    return _Arm(candidate, channel, audits)


def _price(
    config: CompareConfig, arm: _Arm, split: UtilitySplit, turns: Turns, runtime: Runtime
) -> _Price:
    """The rate scales the mean update on the server, so it does not alter what leaks."""
    pricing = Pricing(config.but(model=arm.model), runtime)

    def measure(rate: float, tested: Sequence[CheckedUtterance]) -> Measured:
        training = Training(
            arm.channel, config.local_training, turns, config.training_rounds, ServerRule(rate=rate)
        )
        if deployment := config.deployment:
            training = training.at_scale(deployment)
        return pricing.measure(training, tested, staged(runtime.progress, f"at rate {rate:g}"))

    scores = {rate: measure(rate, split.validation).errors.rate for rate in config.server_rates}
    best = min(scores, key=scores.__getitem__)
    test = measure(best, split.test)
    values = pricing.values_sent(arm.channel)
    return _Price(best, scores, test.errors, test.failed_updates, values)


def _priced(config: CompareConfig, arms: Sequence[_Arm]) -> str:
    trained = f"{counted(config.training_rounds, 'round')} of {config.clients_per_round}"
    if not (deployment := config.deployment):
        return (
            f"Priced at {trained} clients. Noise costs far less in a larger federation: to price "
            "one, give --devices and --per-round."
        )
    sentence = (
        f"Priced for {deployment}, by extrapolation: {trained} clients were trained, with the "
        "noise that the mean of all of the deployment's updates would have."
    )
    if any(arm.channel.cohort > arm.audits[0].channel.cohort for arm in arms):
        sentence += f" The audits sum only {config.clients_per_round} updates, with the same noise."
    if any(stage.source for arm in arms for stage in arm.channel.on("update").stages):
        sentence += " Noise that a defense of your own adds is priced at the small size."
    return sentence


def _summary(
    config: CompareConfig,
    split: UtilitySplit,
    arms: Sequence[_Arm],
    measured: Sequence[tuple[dict[str, Any], _Price]],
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
    sentences = [conclusion(winners, results, untrained, config.limit), _priced(config, arms)]
    return Comparison(
        headline=" ".join(sentences + ["The voices are synthetic."] * synthetic),
        metric=untrained.metric,
        priced=sentences[1],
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
        command=config.command_line(),
    )


def _result(
    arm: _Arm,
    audits: dict[str, Any],
    trained: _Price,
    reference: WordErrors,
    groups: Mapping[str, list[int]],
    limit: float,
) -> DefenseResult:
    proven = [audit.guarantee for audit in audits.values()]
    guarantee = max(proven, key=lambda terms: terms.epsilon) if all(proven) else None
    return DefenseResult(
        spec=arm.candidate.spec,
        audits=audits,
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
