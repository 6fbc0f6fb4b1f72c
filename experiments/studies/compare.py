"""A comparison: an audit and a federated training for each defense."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from attacks.servers.catalog import choose_server
from experiments.studies.pricing import Price, Pricing
from fedasr.corpora.reading import check_columns
from fedasr.defenses.after_training import DistributedDp
from fedasr.defenses.deployment import ServerRule
from fedasr.defenses.grammar import FINETUNED, NONE, Spec, parse_spec, parse_sweeps
from fedasr.defenses.specs import Defenses, parse_defenses, with_sums_of
from fedasr.errors import InputError, Problems, listing
from fedasr.models.layout import Layout
from fedasr.options.studies import CompareConfig
from fedasr.planning.held_out import UtilitySplit, split_speakers
from fedasr.planning.plan import CheckedUtterance
from fedasr.plugins import Choice
from fedasr.progress import staged
from fedasr.report.output import write_report
from fedasr.results.defenses import Change, Comparison, DefenseResult, Scale, Wer, pareto_front
from fedasr.results.findings import Findings, Stopped
from fedasr.results.summaries import PAPERS_ATTACK
from fedasr.statistics.verdict import ADAPTIVE
from fedasr.statistics.wer import WordErrors
from fedasr.storage.files import folder_name
from server.audit.audit import answer_or_stop, prepare_request
from server.audit.listener import train_together
from server.audit.preparation import Audit
from server.federation.runtime import Job, Runtime
from server.questions.question import Answer
from server.training.federated import TrainingPlan, without_device_noise

MOST_CANDIDATES = 100


@dataclass(frozen=True)
class _Arm:
    spec: Spec
    defenses: Defenses
    """As it is priced. In a deployment, its sums are larger than those of its audits."""
    audits: list[Audit]


def comparison_job(config: CompareConfig, runtime: Runtime) -> Job:
    problems, specs = Problems(), []
    if odd := config.changed("cohort", "stale_model"):
        problems.add(
            f"In a comparison, each defense sets {listing(odd)}: write secure-agg:cohort=N or "
            "finetuned:model=DIR."
        )
    with problems.gather():
        config.refuse("strategy", "keep")
    with problems.gather():
        check_columns(config.columns, config.corpora)
    with problems.gather():
        specs = parse_candidates(config.candidates)
    with problems.gather():
        deployment = config.deployment
    with problems.gather():
        # Every row has the same targets, so no row has a speaker who fine-tuned any of the models.
        tuned = [spec.model for spec in specs if spec.model]
        plain = prepare_request(config.audit(), runtime.source, rivals=tuned)
    problems.raise_any()
    model, clients = plain.audits[0].model, config.clients_per_round
    speech = config.for_utility().speech
    split = split_speakers(speech, model, config.test_utterances, tuned, clients)
    if clients > len(split.training):
        raise InputError(
            f"--clients-per-round can be {len(split.training)} at most here, as each is a speaker "
            "who really trains. To price larger rounds, give --devices and --per-round."
        )
    turns = split.turns(clients, config.utterances)
    updates = deployment.updates if deployment else turns.most_updates(config.training_rounds)
    updates = max(updates, *(audit.updates_a_speaker for audit in plain.audits))
    arms = []
    for spec in [parse_spec(NONE), *(spec for spec in specs if spec.steps)]:
        with problems.gather():
            arms.append(_arm(config, spec, updates, model.layout, runtime, tuned))
    problems.raise_any()

    def run() -> list[Comparison]:
        comparison = _Comparer(config, split, arms, runtime).compare()
        comparison.warnings += [f"Not tested: {n}. {why}" for n, why in plain.not_tested.items()]
        if not all(spec.steps for spec in specs):
            comparison.defenses.insert(0, comparison.undefended)
        return [write_report(config.out, comparison)]

    return Job(run, [config.out])


def parse_candidates(given: Sequence[str | tuple[Choice, ...]]) -> list[Spec]:
    if not given:
        raise InputError("Name the defenses to compare with --defense, such as clip and topk.")
    problems, specs = Problems(), parse_sweeps(given, MOST_CANDIDATES)
    for spec in specs:
        with problems.gather():
            _ = spec.model, _defenses(spec)
    problems.raise_any()
    return specs


def _defenses(spec: Spec, updates: int | None = None, layout: Layout | None = None) -> Defenses:
    """A recipe of distributed DP names the size of its sums, and needs no `secure-agg`."""
    cohort = 1 if spec.find("secure-agg") else spec.noise_cohort
    return parse_defenses(spec.without(FINETUNED), cohort=cohort, updates=updates, layout=layout)


def _arm(
    config: CompareConfig,
    spec: Spec,
    updates: int,
    layout: Layout,
    runtime: Runtime,
    tuned: Sequence[str],
) -> _Arm:
    """The audit and the training get the same noise: enough for the one with more updates."""
    defenses = audited = _defenses(spec, updates, layout)
    if deployment := config.deployment:
        without_device_noise(defenses)
        if defenses.cohort > deployment.per_round:
            raise InputError(f"{spec} needs --per-round {defenses.cohort} or more.")
        # A smaller sum gives each device a larger share, which would hide it from fake devices.
        if not choose_server(config.server, defenses.enrolled).fakes_devices:
            audited = with_sums_of(defenses, min(defenses.cohort, config.clients_per_round))
    elif isinstance(defenses.privacy, DistributedDp) and config.clients_per_round < defenses.cohort:
        raise InputError(
            f"{spec} needs --clients-per-round {defenses.cohort} or more, or a deployment to be "
            "priced for: --devices and --per-round."
        )
    audit = config.audit(
        defense=audited.spec,
        cohort=audited.cohort,
        model=spec.model or config.model,
        stale_model=spec.model and config.model,
        out=config.out / "audits" / folder_name(str(spec)),
    )
    audits = prepare_request(audit, runtime.source, audited, tuned).audits
    if defenses.on("model").stages:
        # Whether it fits the model shows only here, and has to show before any training.
        audits[0].global_model()
    return _Arm(spec, defenses, audits)


@dataclass(frozen=True)
class _Comparer:
    config: CompareConfig
    split: UtilitySplit
    arms: list[_Arm]
    runtime: Runtime
    errors: dict[str, WordErrors] = field(default_factory=dict)
    """The test errors of each spec so far. The undefended arm comes first."""
    undefended: dict[str, Answer] = field(default_factory=dict)

    def compare(self) -> Comparison:
        config, arms = self.config, self.arms
        # First, as a model that cannot decode has to show before any training.
        untrained = Pricing(config, self.runtime).untrained(self.split.test)
        self.runtime.say("Training for the audits.")
        train_together([audit for arm in arms for audit in arm.audits], self.runtime)
        rows = [self._row(arm) for arm in arms]
        whole = [row for row in rows if not (row.stopped or row.diverged)]
        front = pareto_front([(row.wer, row.leakage) for row in whole])
        for row, on_front in zip(whole, front, strict=True):
            row.on_front = on_front and row is not rows[0]
        reference, warnings = self.errors[NONE], list(self.split.warnings)
        if untrained.interval(minus=reference)[0] <= 0:
            warnings.append(
                "Undefended training does not clearly lower the WER here, so any defense may look "
                "free. Try more --training-rounds, other --server-rates or another "
                "--utility-corpus."
            )
        scale = Scale(
            rounds=config.training_rounds,
            clients=config.clients_per_round,
            deployment=config.deployment,
            audits_sum_fewer=any(
                arm.defenses.cohort > arm.audits[0].defenses.cohort for arm in arms
            ),
            own_noise=any(s.source for arm in arms for s in arm.defenses.on("update").stages),
        )
        return Comparison(
            metric=untrained.metric,
            scale=scale,
            limit=config.limit,
            cheapest=cheapest({r.spec: self.errors[r.spec] for r in whole if r.meets_limit}),
            defenses=rows[1:],
            undefended=rows[0],
            untrained=_wer(untrained, reference),
            untrained_by_class=self._by_class(untrained),
            test_speakers=len(set(reference.speakers)),
            test_words=sum(reference.words),
            warnings=warnings,
            **config.stamp(),
        )

    def _row(self, arm: _Arm) -> DefenseResult:
        """The server's rate scales the mean update, so it does not alter what leaks."""
        config, runtime = self.config, self.runtime
        runtime.say(f"Auditing and pricing: {arm.spec}")
        results = {audit.config.attribute: answer_or_stop(audit, runtime) for audit in arm.audits}
        answers = {name: each for name, each in results.items() if isinstance(each, Answer)}
        audits = {name: answer.result for name, answer in answers.items()}
        pairs = {n: (before, answers[n]) for n, before in self.undefended.items() if n in answers}
        if not arm.spec.steps:
            self.undefended.update(answers)
        stopped = {name: r for name, r in results.items() if isinstance(r, Stopped)}
        proven = [audit.guarantee for audit in audits.values() if audit.guarantee]
        weakest = max(proven, key=lambda g: g.epsilon) if len(proven) == len(results) else None
        pricing = Pricing(config.but(model=arm.spec.model or config.model), runtime)
        turns = self.split.turns(config.clients_per_round, config.utterances)

        def price(rate: float, tested: Sequence[CheckedUtterance]) -> Price:
            rounds, rule = config.training_rounds, ServerRule(rate=rate)
            plan = TrainingPlan(arm.defenses, config.local_training, turns, rounds, rule)
            if deployment := config.deployment:
                plan = plan.at_scale(deployment)
            return pricing.measure(plan, tested, staged(runtime.progress, f"at rate {rate:g}"))

        prices = {rate: price(rate, self.split.validation) for rate in config.server_rates}
        best = min(prices, key=lambda rate: (prices[rate].diverged, prices[rate].errors.rate))
        test = price(best, self.split.test)
        self.errors[str(arm.spec)] = test.errors
        return DefenseResult(
            spec=str(arm.spec),
            audits=audits,
            stopped=stopped,
            change={name: change_of(*pair) for name, pair in pairs.items()},
            papers_change={
                name: change_of(*pair, (ADAPTIVE, PAPERS_ATTACK))
                for name, pair in pairs.items()
                if PAPERS_ATTACK in audits[name].attacks
            },
            wer_detail=_wer(test.errors, self.errors[NONE]),
            wer_by_class=self._by_class(test.errors),
            server_rate=best,
            validation_wer={rate: each.errors.rate for rate, each in prices.items()},
            failed_updates=test.failed_updates,
            diverged=test.diverged,
            bytes_sent=arm.defenses.encoding.size(pricing.values_sent(arm.defenses)),
            epsilon=weakest.epsilon if weakest else None,
            delta=weakest.delta if weakest else None,
            ideal=arm.defenses.cohort > 1,
            # Another server may get past a guard, so a stop clears nothing.
            meets_limit=not stopped and meets_limit(audits.values(), config.limit),
        )

    def _by_class(self, errors: WordErrors) -> dict[str, Wer]:
        """Returns the WER of each audited class, where the test corpus has those labels."""
        groups, reference = defaultdict(list), self.errors[NONE]
        for labeling in filter(None, (audit.plan.labeling for audit in self.arms[0].audits)):
            for row, utterance in enumerate(self.split.test):
                if label := labeling.label(utterance.attributes):
                    groups[f"{labeling.attribute}: {label}"].append(row)
        return {n: _wer(errors.of(rows), reference.of(rows)) for n, rows in sorted(groups.items())}


def change_of(before: Answer, after: Answer, attacker: tuple[str, str] | None = None) -> Change:
    """Compares one kind of shadows and attack, or else each answer's best.

    The interval is Newcombe's (1998) for paired rates. It joins the two scores' own intervals, by
    how far the same speakers are guessed right. Without guesses for each speaker it is unpaired.
    """
    scores, hits = [], []
    for answer in (before, after):
        result = answer.result
        kind, name = attacker or (result.best.shadows, result.best_attack)
        scores.append(
            (result.adaptive_attacks or result.attacks)[name] if attacker else result.best
        )
        hits.append(answer.hits.get((kind, name), {}))
    paired = np.array([(hit, hits[1][who]) for who, hit in hits[0].items() if who in hits[1]])
    correlation = 0.0
    if len(paired) and paired.std(0).all():
        # Shrunk, as a few speakers who all agree do not show that everyone would.
        correlation = np.corrcoef(paired.T)[0, 1] * (1 - 2 / len(paired))
    old, new = (np.abs(np.subtract(each.ci95, each.balanced_accuracy)) for each in scores)
    below, above = np.sqrt(new**2 + old[::-1] ** 2 - 2 * correlation * new * old[::-1])
    value = scores[1].balanced_accuracy - scores[0].balanced_accuracy
    return Change(value=value, ci95=(value - below, value + above))


def meets_limit(audits: Iterable[Findings], limit: float) -> bool:
    """Returns whether a proof, or else every attack's interval and AUC, keeps to the limit."""
    return all(audit.is_proven(limit) or _is_measured_within(audit, limit) for audit in audits)


def _is_measured_within(audit: Findings, limit: float) -> bool:
    # The limit takes the place of the verdict's margin. Any other reason doubts the score itself.
    own = (audit.adaptive_attacks or audit.attacks).values()
    if audit.reasons or not all(r.is_about_margin for attack in own for r in attack.reasons):
        return False
    return all(
        attack.ci95[1] <= audit.chance + limit and attack.auc <= 0.5 + limit
        for attacks in (audit.attacks, audit.adaptive_attacks, audit.stale_attacks)
        for attack in attacks.values()
    )


def cheapest(errors: Mapping[str, WordErrors]) -> list[str]:
    """Returns the lowest WER first, then those whose paired interval against it reaches zero."""
    ranked = sorted(errors, key=lambda spec: errors[spec].rate)
    return [spec for spec in ranked if errors[spec].interval(minus=errors[ranked[0]])[0] <= 0]


def _wer(errors: WordErrors, reference: WordErrors) -> Wer:
    return Wer(value=errors.rate, ci95=errors.interval(), change_ci95=errors.interval(reference))
