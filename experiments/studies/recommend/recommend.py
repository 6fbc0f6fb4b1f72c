"""From a deployment and a limit to two recipes: secure aggregation, and local DP."""

import math
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from subprocess import DEVNULL, PIPE, Popen

import psutil
import torch

from experiments.studies.recommend import overhead, recipe
from experiments.studies.recommend.costs import cost_of
from experiments.studies.recommend.search import MOST_RATES, PROBES, Candidate, Search, privacy_spec
from experiments.studies.recommend.study import FITTED_ON, Study, prepare_study
from fedasr.defenses.specs import Defenses, parse_defenses
from fedasr.errors import counted, listing
from fedasr.hardware.machine import keep_freed_memory, prepare_process
from fedasr.models.families import open_model
from fedasr.options.studies import RecommendConfig
from fedasr.plugins import ROOT
from fedasr.report.output import write_report
from fedasr.report.recipes import TITLES, app_lines, assumptions, overhead_table
from fedasr.report.tables import Table
from fedasr.results.recommendation import Recommendation, Trial
from server.engines.local import LocalEngine
from server.federation.runtime import Job, Runtime, runtime_for

_SMALLER_STEP, LARGER_STEPS = 1 / 16, tuple(4**power for power in range(1, 8))
"""Factors on the deployment's devices."""
_GOOD_SHARE, _STEPS_TOWARD_IT = 0.8, 2
_BYTES_A_PROCESS, _BYTES_A_WEIGHT = 2**31, 64


def recommendation_job(config: RecommendConfig, runtime: Runtime) -> Job:
    study = prepare_study(config)
    for warning in study.warnings:
        runtime.say(warning)

    def run() -> list[Recommendation]:
        with _helped(config, runtime):
            recommendation = _recommend(study, runtime)
        return [write_report(config.out, recommendation)]

    return Job(run, [config.out])


def _recommend(study: Study, runtime: Runtime) -> Recommendation:
    config, split, deployment = study.config, study.split, study.config.deployment
    search, say = Search(study, runtime), runtime.say
    say("Searching, on the validation speakers.")
    # First, as a model that cannot decode has to show before any training.
    _ = search.untrained
    best = search.tuned(search.best(search.candidates()))
    untrusting = search.untrusting(best)
    plain = search.undefended()
    trials = list(search.trials.values())
    if best.deployment.cohort == 1:
        # No device shares its noise, so both are local DP, and the better holds for any server.
        wers = {each: search.trial(each, is_final=True).cost.wer for each in (best, untrusting)}
        best = untrusting = min(wers, key=wers.__getitem__)

    # A helper takes these in another order, so that neither waits for the other.
    say("Confirming in a larger simulation, on the test speakers.")
    untrained = search.pricing.untrained(split.test)
    undefended = search.errors(plain, search.size, split.test)
    untrusted = recipe.confirmed(search, untrusting, undefended, untrained)
    public = search.public_errors(plain) if study.prices_public else None
    check = [search.trial(best), search.trial(best, is_final=True)]
    summed = None if best == untrusting else recipe.confirmed(search, best, undefended, untrained)
    # Local DP assumes less, so it also serves where secure aggregation would.
    recommended = summed or untrusted

    say("Pricing other deployments.")
    reference = cost_of([undefended], untrained)
    curve = _curve(search, best, plain, bool(recommended), reference.is_clear)
    larger = (trial for trial in curve if trial.deployment.per_round > deployment.per_round)
    smallest = next((trial.deployment for trial in larger if trial.cost.is_clear), None)
    return Recommendation(
        limit=config.limit,
        deployment=deployment,
        metric=untrained.metric,
        wer_untrained=untrained.rate,
        wer_undefended=reference.wer,
        undefended=reference,
        undefended_overhead=overhead.undefended(search.pricing.values_sent(Defenses())),
        wer_public=public.rate if public else None,
        recommended=recommended,
        recommended_untrusted=untrusted,
        smallest_deployment=None if recommended else smallest,
        trials=trials,
        curve=curve,
        check=check,
        simulated_rounds=search.size.rounds,
        validation_untrained=search.untrained.rate,
        validation_undefended=search.trial(plain).cost.wer,
        test_speakers=len(set(untrained.speakers)),
        test_words=sum(untrained.words),
        warnings=[*study.warnings, *_doubts(search, check, plain)],
        synthetic=split.synthetic,
        **config.stamp(),
    )


def _curve(
    search: Search, best: Candidate, plain: Candidate, is_worth: bool, training_helps: bool
) -> list[Trial]:
    """Larger deployments are priced only where they might do what this one does not."""

    def priced(factor: float) -> Trial:
        return search.trial(replace(best, deployment=best.deployment.scaled(factor)))

    curve = [priced(_SMALLER_STEP), priced(1)]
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


def _doubts(search: Search, check: Sequence[Trial], plain: Candidate) -> Iterator[str]:
    boosts = [each.boost for each, _ in search.trials if replace(each, boost=plain.boost) == plain]
    if plain.boost in (min(boosts), max(boosts)):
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


def forecast(study: Study) -> tuple[list[str], list[Table]]:
    config, split, deployment = study.config, study.split, study.config.deployment
    spec, alone = (privacy_spec(config, deployment, 1.0, noise) for noise in ("shared", "local"))
    guarantee = parse_defenses(spec).guarantee
    assert guarantee
    kinds = [kind.trains for kind in study.kinds]
    probes = recipe.UPDATES_FOR_ATTACKS
    if study.tries_subspace:
        kinds.append("a subspace")
        probes += len(study.public[:FITTED_ON])
    small, large = (s.updates * (config.utterances or 1) for s in (study.search_size, study.size))
    validation, test = len(split.validation), len(split.test)
    searched, confirmed = 4 * MOST_RATES + len(kinds), 1 + 2 * config.repeats + study.prices_public
    rows: list[list[str | int]] = [
        ["preparation", 0, probes + PROBES * len(kinds), 2 * validation + test],
        ["search, at most", searched, searched * small, searched * validation],
        ["confirmation", confirmed, confirmed * large, confirmed * test],
        ["other deployments, at least", 1, small, validation],
    ]
    sentences = [
        f"For {deployment}, each device sends at most {counted(guarantee.updates, 'update')}. "
        f"That is user-level differential privacy at epsilon {guarantee.epsilon:g} and delta "
        f"{guarantee.delta:g}. No attack on a balanced binary attribute can exceed "
        f"{guarantee.bound(0.5):.1%} accuracy.",
        *assumptions(guarantee, deployment),
        f"To be tried: {listing(kinds)}. What is already in the store is not run again.",
        *study.warnings,
        "These lines turn such recipes on. The norm and the server's rate are placeholders: they "
        "come from the search, as do the devices' rate and the choice of what is trained.",
        f"{TITLES['recommended']}:",
        app_lines(deployment, "biases", spec, guarantee.cohort, rate=1.0),
        f"{TITLES['recommended_untrusted']}:",
        app_lines(deployment, "biases", alone, 1, rate=1.0),
    ]
    shapes = open_model(config.model, config.language).layout.shapes.values()
    biases = sum(shape[0] for shape in shapes if len(shape) == 1) or 1
    costs = {"Undefended, all weights": overhead.undefended(sum(map(math.prod, shapes)))}
    for title, each in zip(TITLES.values(), (spec, alone), strict=True):
        costs[f"{title}, biases"] = overhead.overhead(each, deployment.per_round, biases)
    work = Table(["Stage", "Trainings", "Training steps", "Utterances decoded"], rows)
    return sentences, [work, overhead_table(costs)]


@contextmanager
def _helped(config: RecommendConfig, runtime: Runtime) -> Iterator[None]:
    """Gives half of the threads to a second process, which works from the study's other end.

    A CPU gets through two trainings side by side in about the time of one on all of its cores. The
    study finds what is done in the store, waits for what is under way, and does the rest by itself.
    """
    shapes = open_model(config.model, config.language).layout.shapes
    threads, weights = torch.get_num_threads(), sum(map(math.prod, shapes.values()))
    fits = psutil.virtual_memory().available > 2 * (_BYTES_A_PROCESS + _BYTES_A_WEIGHT * weights)
    is_here = isinstance(runtime.engine, LocalEngine) and runtime.engine.hardware().device == "cpu"
    # The store is not shared with a user's own code.
    if threads < 2 or config.threads or config.plugins or not (is_here and fits):
        yield
        return
    command = [sys.executable, "-m", __name__, config.model_dump_json(exclude_unset=True)]
    env = os.environ | {"OMP_NUM_THREADS": str(threads // 2)}
    with Popen(command, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, cwd=ROOT, env=env) as helper:
        torch.set_num_threads(threads // 2)
        try:
            yield
        finally:
            helper.kill()
            torch.set_num_threads(threads)


def _help(config: RecommendConfig) -> None:
    study = prepare_study(config)
    with runtime_for(config, LocalEngine(config.clients)) as runtime:
        search, tested = Search(study, runtime), study.split.test
        search.pricing.untrained(tested)
        search.errors(plain := search.undefended(), search.size, tested)
        best = search.tuned(search.best(search.candidates()))
        search.trial(best, is_final=True)
        for repeat in range(config.repeats):
            search.errors(best, search.size, tested, repeat)
        if study.prices_public:
            search.public_errors(plain)


def _end_with_the_parent() -> None:
    """Its end closes our input, even if it was killed."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    keep_freed_memory()
    prepare_process(None)
    _help(RecommendConfig.model_validate_json(sys.argv[1]))
