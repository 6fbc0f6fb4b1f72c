"""What attacks reach against a recipe, and against a secure sum without noise."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations

import numpy as np
import torch
from scipy.special import ndtr

from attacks.featurizer import TensorUpdate
from attacks.linear import Linear, embed
from experiments.studies.pricing import Pricing
from fedasr.defenses.deployment import Deployment, ServerRule
from fedasr.defenses.specs import Channel, parse_channel
from fedasr.errors import UnusableUtterance
from fedasr.planning.held_out import Turns, UtilitySplit
from fedasr.planning.plan import Sample
from fedasr.progress import Progress
from fedasr.results.recommendation import Reached, Recommended, SumsAlone
from fedasr.statistics.membership import MembershipScore
from fedasr.storage.digests import store_key
from fedasr.training.local_training import LocalTraining
from server.audit.ceiling import measure_separation, most_opposed, updates_of
from server.federation.runtime import single_update
from server.federation.uploads import Conditions
from server.training.federated import Diverged, TrainingPlan, without_device_noise
from server.training.membership import Dealt, membership_in

KNOWN_RECORDINGS, MEMBERS = 4, 16
_MOST_SPEAKERS, _LEAST_SPEAKERS = 12, 4


def attack_recipe(
    recipe: Recommended, pricing: Pricing, split: UtilitySplit, progress: Progress
) -> Reached | None:
    """Each device holds one utterance, which is the easiest case for an attack."""
    channel = parse_channel(recipe.spec, layout=pricing.model.layout)
    client = replace(recipe.client, lr=recipe.client.lr * recipe.client.steps, steps=1)
    start = pricing.conditions(channel, client)

    def attack() -> Reached:
        honest, cheating = _ceilings(start, pricing, split, progress)
        held = _membership(recipe, start, pricing, split, progress)
        return Reached(honest=honest, cheating=cheating, membership=held)

    speech = split.turns(1, 1).identity, Turns(split.held_out, 1, 1).identity
    key = store_key("attacks", start.key(speech), repr((recipe.deployment, recipe.server)))
    with suppress(UnusableUtterance, Diverged):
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
    recipe: Recommended,
    start: Conditions,
    pricing: Pricing,
    split: UtilitySplit,
    progress: Progress,
) -> MembershipScore:
    """A few devices move the model as far as they do in the deployment, under all of its noise."""
    assert recipe.deployment
    deployment = recipe.deployment
    dealt = Dealt.of(split.training[:MEMBERS], start.seed)
    turns = Turns(dealt.trainable, len(dealt.trainable), 1)
    all_updates = deployment.rounds * deployment.per_round
    share = min(turns.per_round * deployment.updates / all_updates, 1)
    clipping, deviation = without_device_noise(start.channel)
    rule = ServerRule(rate=recipe.server.stretched(deployment.rounds, 1).rate * share)
    noise = deployment.noise_in_mean(deviation, 1) / share
    plan = TrainingPlan(Channel(clipping.stages), start.local_training, turns, 1, rule, noise)
    trained, strangers = pricing.trained(plan, progress), split.held_out[:MEMBERS]
    return membership_in(trained, dealt, strangers, recipe.guarantee.separation, progress).speaker


def samples_for_sums(split: UtilitySplit) -> list[list[Sample]]:
    """By speaker: two utterances each where enough speakers have two, and otherwise one."""
    for count in (2, 1):
        speakers = [spoken for spoken in split.training if len(spoken) >= count][:_MOST_SPEAKERS]
        if len(speakers) >= _LEAST_SPEAKERS:
            return [[Sample((u,)) for u in spoken[:count]] for spoken in speakers]
    return []


def attack_sums(
    pricing: Pricing, split: UtilitySplit, deployment: Deployment, progress: Progress
) -> SumsAlone | None:
    """Attacks secure aggregation alone, over all of a device's rounds."""
    if not (speakers := samples_for_sums(split)):
        return None
    samples = [sample for own in speakers for sample in own]
    start = pricing.conditions(Channel(), LocalTraining())
    key = store_key("sums", start.key([sample.content for sample in samples]))
    rows = pricing.runtime.store.remembered(
        key, list[list[float]], lambda: _rows(pricing, samples, progress)
    )
    updates = np.reshape(rows, (len(speakers), len(speakers[0]), -1))
    return SumsAlone(
        speakers=len(speakers),
        recording=accuracy_through_sums(updates, 0, deployment),
        speaker=accuracy_through_sums(updates, 1, deployment) if updates.shape[1] > 1 else None,
    )


def accuracy_through_sums(updates: np.ndarray, known: int, deployment: Deployment) -> float:
    """The server scores each sum along the difference of two updates that it made itself.

    `updates` is (speaker, utterance, value). A device sends its first, and `known` is held.
    """
    # Evidence adds up over a device's rounds, and each mate adds noise of its own.
    factor = math.sqrt(deployment.updates / max(deployment.per_round - 1, 1e-12))
    separations = []
    for one, other in combinations(range(len(updates)), 2):
        scores = updates @ (updates[one, known] - updates[other, known])
        spread = np.delete(scores, [one, other], axis=0).std(ddof=1)
        separations.append((scores[one, 0] - scores[other, 0]) / max(spread, 1e-12))
    return float(ndtr(factor * np.array(separations) / 2).mean())


def _rows(pricing: Pricing, samples: Sequence[Sample], progress: Progress) -> list[list[float]]:
    """Short rows with the cosines of the undefended updates."""
    start, packed = pricing.conditions(Channel(), LocalTraining()), []
    for done, sample in enumerate(samples):
        progress(done, len(samples))
        update = single_update(pricing.runtime.engine, start, sample)
        tensors = (TensorUpdate(n, torch.zeros_like(t), t, False) for n, t in update.items())
        packed.append(torch.cat([Linear().featurize(each) for each in tensors]).cpu().numpy())
    return embed([np.stack(packed)], len(packed)).values.tolist()
