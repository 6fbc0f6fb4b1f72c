"""The worst-case distinguishing test, `ceiling`, which does not depend on our list of attacks.

It is the easiest game that a server could be given. It knows two recordings, the update
that each gives and all cohort mates, and has only to say which of the two a speaker keeps sending.
A server that alters W_g may also build it for those two.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from scipy import stats
from scipy.spatial.distance import pdist, squareform

from attacks.catalog import LINEAR
from attacks.servers.opposing import opposing, probing
from fedasr.defenses.after_training import LocalDp, length, lengths
from fedasr.defenses.defense import Update
from fedasr.defenses.guarantee import Guarantee
from fedasr.defenses.specs import Defenses
from fedasr.errors import AuditError, UnusableUtterance, failing_as
from fedasr.hardware.machine import Hardware, map_tensors
from fedasr.models.model import Model
from fedasr.models.weights import Weights, on_device
from fedasr.planning.plan import Sample
from fedasr.progress import Progress
from fedasr.storage.digests import derive_seed, store_key
from fedasr.training.global_model import GlobalModel
from fedasr.training.loop import seeded
from server.audit.listener import Listener, Recorded
from server.federation.runtime import Engine, Runtime, single_update
from server.federation.uploads import Conditions

# The lower limit holds at 99.9%: it rests on a mean and a spread, along each of two directions.
_TAIL = 0.001 / 4
_VALUES_DRAWN, _LEAST_DRAWS, _MOST_DRAWS = 6e8, 16, 100
_CANDIDATES, _PAIRS_TRIED, _OPPOSITE = 500, 5, -0.9
_CERTAIN = 1e9
"""The separation of updates that differ where there is no noise. JSON has no infinity."""

Pair = list[Update]


class FalseGuarantee(AuditError):
    """The noise is measurably less than the stated epsilon takes."""


@dataclass(frozen=True)
class Separation:
    """A separation says how many deviations of the noise apart two updates' scores lie."""

    estimate: float
    lower_limit: float

    def ceiling(self, updates: int, shares: int) -> float:
        """Each update repeats the evidence, and each honest device in a sum adds noise."""
        return float(stats.norm.cdf(math.sqrt(updates / shares) * self.estimate / 2))


def measure_ceiling(
    listener: Listener, recorded: Recorded, runtime: Runtime, guarantee: Guarantee | None
) -> float:
    audit, one = listener.audit, _separation(listener, recorded, runtime)
    shares = 1 if audit.server.fakes_devices else audit.defenses.cohort - audit.defenses.colluders
    least = replace(one, estimate=one.lower_limit)
    ceiling, low = (each.ceiling(audit.updates_allowed, shares) for each in (one, least))
    if guarantee and low > guarantee.bound(0.5):
        raise FalseGuarantee(
            f"The guarantee is false. Epsilon {guarantee.epsilon:g} allows an accuracy of "
            f"{guarantee.bound(0.5):.1%} at most, but the worst-case distinguishing test has "
            f"{ceiling:.1%} (at least {low:.1%}, with 99.9% confidence). "
            f"{audit.defenses.spec} adds less noise than it should."
        )
    return ceiling


def measure_separation(
    defenses: Defenses, pairs: Sequence[Pair], seed: int, hardware: Hardware, progress: Progress
) -> Separation:
    """Of the pair that the defenses leave farthest apart, by the better of two linear scores.

    Both updates get the same fresh noise in each draw. That leaves the noise in each one's spread,
    but takes it out of the distance between them, which few draws then measure well.
    """

    def sent(update: Update, draw: int) -> Update:
        draw_seed = derive_seed("ceiling", seed, draw)
        with seeded(draw_seed, hardware):
            return defenses.alter_update(update, np.random.default_rng(draw_seed))

    apart = ((pair, _minus(*(sent(update, -1) for update in pair))) for pair in pairs)
    pair, difference = max(apart, key=lambda each: float(length(each[1])))
    directions = [_minus(*pair), difference]
    stages = defenses.on("update").stages
    if stages and isinstance(stages[-1].defense, LocalDp) and not any(s.source for s in stages):
        first = sent(pair[0], -2)
        gaps = np.abs(_along(directions, _minus(first, sent(pair[1], -2))))
        noise = _minus(first, sent(pair[0], -3))
        # The lower limit is so close that it is the estimate, which luck would put above the bound.
        least = _best_ratio(gaps, np.array([_most_spread(noise, each) for each in directions]))
        return Separation(least, least)
    size = sum(tensor.numel() for tensor in pair[0].values())
    draws = int(np.clip(_VALUES_DRAWN / size, _LEAST_DRAWS, _MOST_DRAWS))
    scores = np.zeros((draws, len(pair), len(directions)))
    for draw in range(draws):
        scores[draw] = [_along(directions, sent(update, draw)) for update in pair]
        progress(draw + 1, draws, "worst-case test")
    gaps, spreads = scores[:, 0] - scores[:, 1], scores.std(0, ddof=1)
    least_gap = abs(gaps.mean(0)) - stats.t.isf(_TAIL, draws - 1) * stats.sem(gaps)
    most_spread = spreads.max(0) * math.sqrt((draws - 1) / stats.chi2.ppf(_TAIL, draws - 1))
    estimate = _best_ratio(abs(gaps.mean(0)), spreads.mean(0))
    return Separation(estimate, _best_ratio(least_gap, most_spread))


def _most_spread(noise: Update, direction: Update) -> float:
    """An upper limit on the deviation of a score, from the difference of two Gaussian draws.

    Every value measures that noise. Tensors are also taken one by one, in case one lacks it.
    """
    sizes = np.array([tensor.numel() for tensor in noise.values()])
    squares = _squares(noise) / 2
    weights = _squares({name: direction[name] for name in noise})
    pooled = squares.sum() / stats.chi2.ppf(_TAIL / 2, sizes.sum()) * weights.sum()
    by_tensor = squares / stats.chi2.ppf(_TAIL / 2 / len(sizes), sizes.clip(min=1)) @ weights
    return math.sqrt(min(pooled, by_tensor))


def _squares(update: Update) -> np.ndarray:
    return torch.stack(list(lengths(update).values())).square().cpu().numpy()


def _separation(listener: Listener, recorded: Recorded, runtime: Runtime) -> Separation:
    audit, store, failures = listener.audit, runtime.store, recorded.failures
    keys = {sample: key for sample, key in recorded.clearest.items() if sample not in failures}
    featurizer = audit.attacks.members.get(LINEAR, list(audit.attacks.featurizers))[0]
    if audit.noise_free.stages == audit.defenses.stages:
        first, *others = keys.values()
        row = store.features([first], featurizer).values
        if any(not np.array_equal(row, store.features([k], featurizer).values) for k in others):
            return Separation(_CERTAIN, _CERTAIN)
    terms = audit.defenses.identity, repr(audit.config.local_training), audit.server.alters
    facts = list(keys.values()), terms, featurizer
    measure = partial(_measure, listener, runtime, keys, featurizer)
    return store.remembered(store_key("ceiling", facts), Separation, measure)


def _measure(
    listener: Listener, runtime: Runtime, keys: dict[int, str], featurizer: str
) -> Separation:
    """The store keeps no weights, so the two most distant updates are trained once more."""
    audit, hardware = listener.audit, runtime.engine.hardware().nearest()
    keys = {sample: keys[sample] for sample in sorted(keys, key=keys.__getitem__)[:_CANDIDATES]}
    paths = [runtime.store.features_path(key, featurizer) for key in keys.values()]
    distances = squareform(pdist(audit.attacks.featurizers[featurizer].load(paths).values))
    farthest = np.unravel_index((distances - np.eye(len(keys))).argmax(), distances.shape)
    one, other = (audit.plan.samples[list(keys)[place]] for place in farthest)
    stages = audit.defenses.on("audio", "model").stages
    muted = tuple(replace(s, muted=s.acts_on("update")) for s in stages)
    training = Defenses(muted, guard=audit.defenses.guard)
    conditions = replace(listener.first_round.conditions, defenses=training)
    with failing_as("A client failed in the worst-case test", UnusableUtterance, fault=AuditError):
        pairs = [updates_of(runtime.engine, conditions, [one, other])]
    if audit.server.alters:
        # Devices may refuse these weights, or fail on them.
        with suppress(UnusableUtterance):
            conditions = replace(listener.federation.start, defenses=training)
            pairs.append(most_opposed(audit.model, audit.plan.samples, runtime.engine, conditions))
    return measure_separation(audit.defenses, pairs, audit.config.seed, hardware, runtime.progress)


def most_opposed(
    model: Model, samples: Sequence[Sample], engine: Engine, conditions: Conditions
) -> Pair:
    """Layer drop and dropout fall otherwise on each recording, so the server tries a few."""
    best: Pair = []
    least = math.inf
    for first, second in pairwise(samples[: _PAIRS_TRIED + 1]):
        others = [second, *samples]
        said = first.utterances[0].text
        other = max(others, key=lambda each: each.utterances[0].text != said)
        pair = _opposed(model, engine, conditions, [first, other])
        cosine = _along(pair[:1], pair[1])[0] / (math.prod(float(length(u)) for u in pair) + 1e-300)
        if not best or cosine < least:
            least, best = cosine, pair
        if least < _OPPOSITE:
            break
    return best


def _opposed(model: Model, engine: Engine, conditions: Conditions, samples: list[Sample]) -> Pair:
    # The server knows both recordings, so it can train on them as it likes.
    whole = probing(GlobalModel.build(model, Defenses(), conditions.seed))
    step = replace(conditions.local_training, optimizer="sgd", lr=1.0, steps=1, mode="eval")
    probe = replace(conditions, sent=whole, local_training=step, defenses=Defenses())
    sent = opposing(conditions.sent, updates_of(engine, probe, samples), conditions.local_training)
    return updates_of(engine, replace(conditions, sent=sent), samples)


def updates_of(engine: Engine, conditions: Conditions, samples: Sequence[Sample]) -> Pair:
    device = engine.hardware().nearest().device
    return [on_device(single_update(engine, conditions, sample), device) for sample in samples]


def _minus(one: Update, other: Weights) -> Update:
    return map_tensors(lambda name, tensor: tensor - other[name], one)


def _along(directions: Sequence[Update], update: Update) -> list[float]:
    """By `sum`, which adds in pairs. A float32 dot product drifts over millions of terms."""
    parts = map_tensors(
        lambda name, tensor: torch.stack([(tensor * d[name]).sum() for d in directions]), update
    )
    return torch.stack(list(parts.values())).double().sum(0).tolist()


def _best_ratio(gaps: np.ndarray, spreads: np.ndarray) -> float:
    return float(np.max(gaps.clip(min=0) / np.maximum(spreads, abs(gaps) / _CERTAIN + 1e-300)))
