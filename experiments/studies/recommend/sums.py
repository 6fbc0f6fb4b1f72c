"""An attack on secure aggregation alone, over all of a device's rounds in a deployment.

The game is the one that a bound limits: a choice between two. The server scores each sum along the
difference of two updates that it made itself. A linear score passes through a sum, and the other
devices add noise to it, whose size is measured here on real updates.
"""

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np
import torch
from scipy.special import ndtr

from attacks.attack import TensorUpdate
from attacks.linear import Linear, embed
from experiments.studies.pricing import Pricing
from fedasr.defenses.channel import Channel
from fedasr.defenses.deployment import Deployment
from fedasr.planning.held_out import UtilitySplit
from fedasr.planning.plan import Sample
from fedasr.progress import Progress
from fedasr.results.recommendation import SumsAlone
from fedasr.training.local_training import LocalTraining
from server.federation.runtime import single_update

_MOST_SPEAKERS, _LEAST_SPEAKERS = 12, 4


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
    if not (speakers := samples_for_sums(split)):
        return None
    samples = [sample for own in speakers for sample in own]
    key = pricing.conditions(Channel(), LocalTraining()).key(
        "sums", [sample.content for sample in samples]
    )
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
    """`updates` is (speaker, utterance, value). A device sends its first, and `known` is held."""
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
