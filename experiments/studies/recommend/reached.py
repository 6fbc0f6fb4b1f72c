"""What the attacks of `audit` and `train` reach against a recipe, at its deployment's noise."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations

import numpy as np

from experiments.studies.pricing import Pricing, Training, without_device_noise
from fedasr.defenses.channel import Channel
from fedasr.defenses.deployment import Deployment, ServerRule
from fedasr.defenses.specs import parse_channel
from fedasr.errors import UnusableUtterance
from fedasr.planning.held_out import Turns, UtilitySplit
from fedasr.planning.plan import CheckedUtterance
from fedasr.progress import Progress
from fedasr.results.recommendation import Reached, Recommended
from fedasr.statistics.membership import MembershipScore
from fedasr.storage.digests import code_digest
from server.audit.ceiling import measure_separation, most_opposed, updates_of
from server.federation.uploads import Conditions
from server.training.membership import Dealt, find_members, losses_of

KNOWN_RECORDINGS, MEMBERS = 4, 16


def attack_recipe(
    recipe: Recommended, pricing: Pricing, split: UtilitySplit, progress: Progress
) -> Reached | None:
    """Each device holds one utterance, which is the easiest case for an attack."""
    channel = parse_channel(recipe.spec, layout=pricing.model.layout)
    client = replace(recipe.client, lr=recipe.client.lr * recipe.client.steps, steps=1)
    start = pricing.conditions(channel, client)

    def attack() -> Reached:
        assert recipe.deployment
        honest, cheating = _ceilings(start, pricing, split, progress)
        whole = recipe.server.stretched(recipe.deployment.rounds, 1).rate
        held = _membership(start, recipe.deployment, whole, pricing, split, progress)
        return Reached(honest=honest, cheating=cheating, membership=held)

    speech = split.turns(1, 1).identity, Turns(split.held_out, 1, 1).identity
    key = start.key("attacks", code_digest(), speech, repr((recipe.deployment, recipe.server)))
    with suppress(UnusableUtterance):
        return pricing.runtime.store.remembered(key, Reached, attack)
    return None


def _ceilings(
    start: Conditions, pricing: Pricing, split: UtilitySplit, progress: Progress
) -> tuple[float, float]:
    """Of an honest server, and of one that alters the model and fakes the rest of each sum."""
    engine, channel, guarantee = pricing.runtime.engine, start.channel, start.channel.guarantee
    assert guarantee
    undefended = replace(start, channel=channel.on("model"))
    # Of different speakers, as one recording cannot be told from itself.
    samples = Turns([*split.training, *split.held_out], KNOWN_RECORDINGS, 1).round(1)
    pairs = [list(pair) for pair in combinations(updates_of(engine, undefended, samples), 2)]
    honest = measure_separation(channel, pairs, start.seed, start.hardware.nearest(), progress)
    # Devices may fail on the weights that were built for two recordings.
    with suppress(UnusableUtterance):
        pairs.append(most_opposed(pricing.model, samples[:3], engine, undefended))
    alone = measure_separation(channel, pairs, start.seed, start.hardware.nearest(), progress)
    return honest.ceiling(guarantee.updates, guarantee.cohort), alone.ceiling(guarantee.updates, 1)


def _membership(
    start: Conditions,
    deployment: Deployment,
    whole_rate: float,
    pricing: Pricing,
    split: UtilitySplit,
    progress: Progress,
) -> MembershipScore:
    """A few devices move the model as far as they do in the deployment, under all of its noise."""
    dealt = Dealt.of(split.training[:MEMBERS], start.seed)
    turns = Turns(dealt.trainable, len(dealt.trainable), 1)
    all_updates = deployment.rounds * deployment.per_round
    share = min(turns.per_round * deployment.updates / all_updates, 1)
    clipping, deviation = without_device_noise(start.channel)
    rule, noise = (
        ServerRule(rate=whole_rate * share),
        deployment.noise_in_mean(deviation, 1) / share,
    )
    training = Training(Channel(clipping.stages), start.local_training, turns, 1, rule, noise)
    final, _ = pricing.train(replace(start, channel=training.channel), training, progress)

    def losses(speech: Sequence[CheckedUtterance]) -> list[np.ndarray]:
        return [losses_of(w, pricing.model, start, speech, progress) for w in (start.sent, final)]

    guarantee, strangers = start.channel.guarantee, split.held_out[:MEMBERS]
    assert guarantee
    return find_members(
        dealt, turns, 1, strangers, losses, start.seed, guarantee.separation
    ).speaker
