"""From a deployment and a limit to two recipes: for an honest server, and for any."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from experiments.studies.recommend.costs import (
    by_group,
    cost_of,
    pooled,
    share_kept,
    without_runaways,
)
from experiments.studies.recommend.helper import helped
from experiments.studies.recommend.kinds import FITTED_ON
from experiments.studies.recommend.reached import (
    KNOWN_RECORDINGS,
    MEMBERS,
    attack_recipe,
    attack_sums,
    samples_for_sums,
)
from experiments.studies.recommend.search import (
    MOST_RATES,
    PROBES,
    Candidate,
    Search,
    Size,
    privacy_spec,
)
from experiments.studies.recommend.study import Study, candidates_of, prepare_study
from fedasr.defenses.grammar import Step
from fedasr.defenses.specs import parse_channel
from fedasr.errors import counted, listing
from fedasr.flower.secagg import secagg_settings
from fedasr.models.families import open_model
from fedasr.options.studies import RecommendConfig
from fedasr.progress import staged
from fedasr.report.output import write_report
from fedasr.report.recommendation import TITLES
from fedasr.report.tables import Table
from fedasr.report.wording import app_lines, device_spec
from fedasr.results.recommendation import Recommendation, Recommended, Trial
from fedasr.statistics.wer import WordErrors
from server.federation.runtime import Job, Runtime

SMALLER_STEPS, LARGER_STEPS = (1 / 16,), tuple(4**power for power in range(1, 8))
"""Factors on the deployment's devices."""
_GOOD_SHARE, _STEPS_TOWARD_IT = 0.8, 2


def recommendation_job(config: RecommendConfig, runtime: Runtime) -> Job:
    study = prepare_study(config)
    for warning in study.warnings:
        runtime.say(warning)

    def run() -> list[Recommendation]:
        shapes = open_model(config.model, config.language).layout.shapes
        with helped(config, runtime, sum(map(math.prod, shapes.values()))):
            recommendation = _recommend(study, runtime)
        return [write_report(config.out, recommendation)]

    return Job(run, [config.out])


def _recommend(study: Study, runtime: Runtime) -> Recommendation:
    config, split, deployment = study.config, study.split, study.config.deployment
    search, say = Search(config, split, runtime), runtime.say
    say("Searching, on the validation speakers.")
    # First, as a model that cannot decode has to show before any training.
    _ = search.untrained
    candidates, narrow = candidates_of(study, search)
    best = search.tuned(search.best(candidates))
    untrusting = search.untrusting([best, *narrow])
    if best.deployment.cohort == 1:
        # No device shares its noise, so both are local DP, and the better holds for any server.
        best = untrusting = min(best, untrusting, key=search.validation_wer)
    plain = search.undefended()
    trials = list(search.trials.values())

    # A helper takes these in another order, so that neither waits for the other.
    say("Confirming in a larger simulation, on the test speakers.")
    clients, untrained = search.size.clients, search.pricing.untrained(split.test)
    undefended = search.errors(plain, clients, split.test)
    untrusted = _confirmed(study, search, untrusting, undefended, untrained)
    public = search.public_errors(plain, study.public) if study.prices_public else None
    check = [search.trial(best), search.trial(best, clients)]
    summed = None if best == untrusting else _confirmed(study, search, best, undefended, untrained)
    # What holds against any server also holds against an honest one.
    recommended = summed or untrusted
    is_worth = recommended is not None

    say("Pricing other deployments.")
    reference = cost_of([undefended], untrained)
    curve = _curve(search, best, plain, is_worth, reference.is_clear)
    larger = (trial for trial in curve if trial.deployment.per_round > deployment.per_round)
    smallest = next((trial.deployment for trial in larger if trial.cost.is_clear), None)
    sums = attack_sums(
        search.pricing, split, deployment, staged(runtime.progress, "attacking the sums")
    )

    return Recommendation(
        limit=config.limit,
        deployment=deployment,
        metric=untrained.metric,
        wer_untrained=untrained.rate,
        wer_undefended=reference.wer,
        undefended=reference,
        wer_public=public.rate if public else None,
        recommended=recommended,
        recommended_untrusted=untrusted,
        smallest_deployment=None if is_worth else smallest,
        trials=trials,
        curve=curve,
        check=check,
        simulated_rounds=search.size.rounds,
        validation_untrained=search.untrained.rate,
        validation_undefended=search.trial(plain).cost.wer,
        secure_aggregation_alone=sums,
        test_speakers=len(set(untrained.speakers)),
        test_words=sum(untrained.words),
        warnings=[*study.warnings, *_doubts(search, check, plain)],
        synthetic=split.synthetic,
        config=config.model_dump(mode="json"),
        command=config.command_line(),
    )


def _curve(
    search: Search, best: Candidate, plain: Candidate, is_worth: bool, training_helps: bool
) -> list[Trial]:
    """Larger deployments are priced only where they might do what this one does not."""

    def priced(factor: float) -> Trial:
        return search.trial(replace(best, deployment=best.deployment.scaled(factor)))

    curve = [priced(factor) for factor in (*SMALLER_STEPS, 1)]
    if is_worth:
        for factor in LARGER_STEPS[:_STEPS_TOWARD_IT]:
            if curve[-1].cost.gain < _GOOD_SHARE * search.trial(plain).cost.gain:
                curve.append(priced(factor))
    elif training_helps:
        for factor in LARGER_STEPS:
            curve.append(priced(factor))
            if curve[-1].cost.is_clear:
                break
    return list({trial.deployment: trial for trial in curve}.values())


def _confirmed(
    study: Study, search: Search, best: Candidate, undefended: WordErrors, untrained: WordErrors
) -> Recommended | None:
    """The recipe, if its gain on the test speakers is clear."""
    tested, repeats = study.split.test, range(study.config.repeats)
    defended = [search.errors(best, search.size.clients, tested, n) for n in repeats]
    if not (cost := cost_of(defended, untrained)).is_clear:
        return None
    deployment, (client, mod_spec) = best.deployment, search.client(best)
    privacy = parse_channel(mod_spec).privacy
    assert privacy
    guarantee, is_summed = privacy.guarantee, privacy.guarantee.cohort > 1
    devices, dropouts = deployment.per_round, 1 - deployment.quorum / deployment.per_round
    models = pooled(defended), *(pooled([e] * len(defended)) for e in (undefended, untrained))
    share, interval = share_kept(*models)
    calm_share, calm_interval = share_kept(*without_runaways(*models))
    server = search.server(best, search.size.clients).stretched(
        search.simulated(best, search.size.clients).rounds, deployment.rounds
    )
    summing = str(Step.of("secure-agg", cohort=devices)) if is_summed else ""
    recipe = Recommended(
        **cost.model_dump(),
        spec="+".join(filter(None, [summing, best.kind.spec, mod_spec])),
        trains=best.kind.trains,
        model_spec=best.kind.spec,
        mod_spec=device_spec(deployment, mod_spec, guarantee.cohort),
        bound=guarantee.bound(0.5),
        epsilon=guarantee.epsilon,
        delta=guarantee.delta,
        updates_per_device=guarantee.updates,
        noise_multiplier=privacy.deviation * math.sqrt(guarantee.cohort) / privacy.norm,
        trained_weights=search.pricing.values_sent(parse_channel(best.kind.spec)),
        client=client,
        server=server.model_copy(update={"rate": float(f"{server.rate:.3g}")}),
        # Under Flower's own sum, a device cannot insist on more devices than share the noise.
        secagg=secagg_settings(mod_spec, per_round=devices, dropouts=dropouts)
        if is_summed and not deployment.colluding
        else None,
        share_kept=share if interval else None,
        share_kept_ci95=interval,
        share_kept_without_runaways=calm_share if calm_interval else None,
        repeats=[cost_of([errors], untrained) for errors in defended],
        groups=by_group(tested, defended, undefended, untrained),
        deployment=deployment,
    )
    progress = staged(search.pricing.runtime.progress, "attacking the recipe")
    recipe.reached = attack_recipe(recipe, search.pricing, study.split, progress)
    return recipe


def _doubts(search: Search, check: Sequence[Trial], plain: Candidate) -> Iterator[str]:
    if search.is_at_an_end(plain):
        yield (
            "The best undefended rate was the last that was tried, so undefended training may "
            "gain more than is shown."
        )
    small, large = check
    if small.clients == large.clients:
        yield "The extrapolation is not checked, as no larger round could be simulated."
    elif large.cost.gain < small.cost.gain_ci95[0]:
        yield "The larger simulation gained clearly less than the small one: doubt the price."
    for training in dict.fromkeys(search.diverged):
        yield f"A final training diverged, and counts every word as wrong: {training}."
    if search.failed_updates:
        yield f"In some trainings, up to {counted(search.failed_updates, 'update')} failed."


def forecast(study: Study) -> tuple[list[str], Table]:
    config, split, deployment = study.config, study.split, study.config.deployment
    spec = privacy_spec(config, deployment, norm=1.0, local=False)
    guarantee, size = parse_channel(spec).guarantee, Size.of(config, split)
    assert guarantee
    kinds = [kind.trains for kind in study.kinds]
    probes = 2 * (KNOWN_RECORDINGS + MEMBERS) + sum(map(len, samples_for_sums(split)))
    if study.tries_subspace:
        kinds += ["a subspace", "a few directions"]
        probes += len(study.public[:FITTED_ON])
    small, large = (size.rounds * n for n in (size.searching_clients, size.clients))

    def row(stage: str, trainings: int, updates: int, decoded: int) -> list[str | int]:
        return [stage, trainings, trainings * updates * config.utterances, trainings * decoded]

    validation, test = len(split.validation), len(split.test)
    rows: list[list[str | int]] = [
        ["preparation", 0, probes + PROBES * len(kinds), 2 * validation + test],
        row("search, at most", 4 * MOST_RATES + len(kinds), small, validation),
        row("confirmation", 1 + 2 * config.repeats + study.prices_public, large, test),
        row("other deployments, at least", len(SMALLER_STEPS), small, validation),
    ]
    sentences = [
        f"For {deployment}, each device sends at most {counted(guarantee.updates, 'update')}. "
        f"At epsilon {guarantee.epsilon:g} and delta {guarantee.delta:g}, no attack then answers a "
        f"yes-or-no question about one person rightly more than {guarantee.bound(0.5):.1%} of the "
        "time, if both answers were equally likely.",
        f"To be tried: {listing(kinds)}. What is already in the store is not run again.",
        *study.warnings,
        "These lines turn such recipes on. The norm and the server's rate are placeholders: they "
        "come from the search, as do the devices' rate and the choice of what is trained.",
        f"{TITLES['recommended']}:",
        app_lines(deployment, "biases", spec, guarantee.cohort, rate=1.0),
        f"{TITLES['recommended_untrusted']}:",
        app_lines(deployment, "biases", privacy_spec(config, deployment, 1.0, True), 1, rate=1.0),
    ]
    return sentences, Table(["Stage", "Trainings", "Training steps", "Utterances decoded"], rows)
