"""A recipe's confirmation on the test speakers, and what attacks reach with and without it."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import combinations

from experiments.studies.recommend import costs
from experiments.studies.recommend.overhead import overhead
from experiments.studies.recommend.search import Candidate, Search
from fedasr.defenses.deployment import ServerRule
from fedasr.defenses.specs import Defenses, parse_defenses
from fedasr.errors import UnusableUtterance
from fedasr.planning.held_out import Turns
from fedasr.progress import Progress, staged
from fedasr.results.recommendation import Overhead, Reached, Recommended
from fedasr.statistics.membership import MembershipScore
from fedasr.statistics.wer import WordErrors
from fedasr.storage.digests import store_key
from server.audit.ceiling import measure_separation, most_opposed, updates_of
from server.federation.uploads import Conditions
from server.training.federated import (
    Dealt,
    Diverged,
    TrainingPlan,
    membership_in,
    without_device_noise,
)

_RECORDINGS, _MEMBERS = 4, 16
UPDATES_FOR_ATTACKS = 2 * (_RECORDINGS + _MEMBERS)


def confirmed(
    search: Search, best: Candidate, undefended: WordErrors, untrained: WordErrors
) -> Recommended | None:
    tested, size = search.split.test, search.size
    defended = [search.errors(best, size, tested, n) for n in range(search.config.repeats)]
    if not (cost := costs.cost_of(defended, untrained)).is_clear:
        return None
    deployment, (client, mod_spec) = best.deployment, search.client(best)
    defenses = parse_defenses(mod_spec)
    privacy, guarantee = defenses.privacy, defenses.guarantee
    assert privacy
    assert guarantee
    repeated = ([errors] * len(defended) for errors in (undefended, untrained))
    models = [costs.pooled(each) for each in (defended, *repeated)]
    share, interval = costs.share_kept(*models)
    calm_share, calm_interval = costs.share_kept(*costs.without_runaways(*models))
    server = search.server(best, size).stretched(best.simulated(size).rounds, deployment.rounds)
    weights = search.pricing.values_sent(parse_defenses(best.kind.spec))
    measure = partial(overhead, mod_spec, deployment.per_round, weights)
    recipe = Recommended(
        **cost.model_dump(),
        spec="+".join(filter(None, [best.kind.spec, mod_spec])),
        trains=best.kind.trains,
        model_spec=best.kind.spec,
        mod_spec=mod_spec,
        bound=guarantee.bound(0.5),
        epsilon=guarantee.epsilon,
        delta=guarantee.delta,
        updates_per_device=guarantee.updates,
        noise_multiplier=privacy.deviation * math.sqrt(guarantee.cohort) / privacy.norm,
        trained_weights=weights,
        client=client,
        server=server.model_copy(update={"rate": float(f"{server.rate:.3g}")}),
        overhead=search.runtime.store.remembered(
            store_key("overhead", *measure.args), Overhead, measure
        ),
        share_kept=share if interval else None,
        share_kept_ci95=interval,
        share_kept_without_runaways=calm_share if calm_interval else None,
        repeats=[costs.cost_of([errors], untrained) for errors in defended],
        groups=costs.by_group(tested, defended, undefended, untrained),
        deployment=deployment,
    )
    recipe.reached = _attacked(recipe, search)
    return recipe


def _attacked(recipe: Recommended, search: Search) -> Reached | None:
    """Each device holds one utterance, which is the easiest case for an attack."""
    pricing, split = search.pricing, search.split
    defenses = parse_defenses(recipe.spec, layout=pricing.model.layout)
    client = replace(recipe.client, lr=recipe.client.lr * recipe.client.steps, steps=1)
    start = pricing.conditions(defenses, client)

    def attack() -> Reached:
        progress = staged(search.runtime.progress, "attacking the recipe")
        honest, cheating = _ceilings(start, search, progress)
        held = _membership(recipe, start, search, progress)
        return Reached(honest=honest, cheating=cheating, membership=held)

    speech = split.turns(1, 1).identity, Turns(split.held_out, 1, 1).identity
    key = store_key("attacks", start.key(speech), repr((recipe.deployment, recipe.server)))
    with suppress(UnusableUtterance, Diverged):
        return search.runtime.store.remembered(key, Reached, attack)
    return None


def _ceilings(start: Conditions, search: Search, progress: Progress) -> tuple[float, float]:
    """Of an honest server, and of one that alters the model and fakes devices if it can."""
    engine, defenses, guarantee = search.runtime.engine, start.defenses, start.defenses.guarantee
    assert guarantee
    undefended = replace(start, defenses=defenses.on("model"))
    # Of different speakers, as one recording cannot be told from itself.
    samples = Turns([*search.split.training, *search.split.held_out], _RECORDINGS, 1).round(1)
    pairs = [list(pair) for pair in combinations(updates_of(engine, undefended, samples), 2)]
    honest = measure_separation(defenses, pairs, start.seed, start.hardware.nearest(), progress)
    # Devices may fail on the weights that were built for two recordings.
    with suppress(UnusableUtterance):
        pairs.append(most_opposed(search.pricing.model, samples[:3], engine, undefended))
    alone = measure_separation(defenses, pairs, start.seed, start.hardware.nearest(), progress)
    updates, shares = guarantee.updates, guarantee.alone().cohort
    return honest.ceiling(updates, guarantee.cohort), alone.ceiling(updates, shares)


def _membership(
    recipe: Recommended, start: Conditions, search: Search, progress: Progress
) -> MembershipScore:
    """A few devices move the model as far as they do in the deployment, under all of its noise."""
    assert recipe.deployment
    deployment, split = recipe.deployment, search.split
    dealt = Dealt.of(split.training[:_MEMBERS], start.seed)
    turns = Turns(dealt.trainable, len(dealt.trainable), 1)
    all_updates = deployment.rounds * deployment.per_round
    share = min(turns.per_round * deployment.updates / all_updates, 1)
    clipping, deviation = without_device_noise(start.defenses)
    rule = ServerRule(rate=recipe.server.stretched(deployment.rounds, 1).rate * share)
    noise = deployment.noise_in_mean(deviation, 1) / share
    plan = TrainingPlan(Defenses(clipping.stages), start.local_training, turns, 1, rule, noise)
    trained, strangers = search.pricing.trained(plan, progress), split.held_out[:_MEMBERS]
    return membership_in(trained, dealt, strangers, recipe.guarantee.separation, progress).speaker
