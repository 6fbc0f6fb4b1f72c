"""What does not depend on our list of attacks: the proven bound, and the measured ceiling.

The ceiling is the easiest game that a server could be given. It knows two recordings, the update
that each gives and all cohort mates, and has only to say which of the two a speaker keeps sending.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from scipy import stats
from scipy.spatial.distance import pdist, squareform

from attacks.catalog import LINEAR
from fedasr.defenses.channel import Channel
from fedasr.defenses.defense import Update
from fedasr.defenses.guarantee import Guarantee
from fedasr.errors import AuditError
from fedasr.hardware.cores import map_tensors
from fedasr.hardware.machine import Hardware
from fedasr.models.weights import Weights, on_device
from fedasr.progress import Progress, silent
from fedasr.storage.digests import code_digest, derive_seed, digest
from fedasr.storage.store import Store
from fedasr.training.loop import seeded
from server.findings import load_stored
from server.inbox import Engine, Inbox
from server.preparation import Audit
from server.rounds import Keys, Received
from server.schedule import Conditions, Upload

# The lower limit holds at 99.9%: it rests on a mean and a spread, along each of two directions.
_TAIL = 0.001 / 4
_VALUES_DRAWN, _LEAST_DRAWS, _MOST_DRAWS = 6e8, 16, 100
_CANDIDATES = 500
_CERTAIN = 1e9
"""The separation of updates that differ where there is no noise. JSON has no infinity."""


@dataclass(frozen=True)
class Limits:
    guarantee: Guarantee | None
    bound: float | None
    ceiling: float
    warnings: list[str]


@dataclass(frozen=True)
class Separation:
    """How many deviations of the noise apart two updates' scores lie."""

    estimate: float
    lower_limit: float


def find_limits(
    audit: Audit, received: Received, engine: Engine, chance: float, progress: Progress
) -> Limits:
    """Raises `AuditError` if the ceiling shows the guarantee to be false."""
    guarantee, warnings = audit.channel.guarantee, audit.channel.void_claims
    if guarantee and (flaw := _flaw_in_the_sums(audit, received, guarantee)):
        warnings.append(f"Epsilon {guarantee.epsilon:g} does not hold: {flaw}.")
        guarantee = None
    one = _separation(audit, received, engine, progress)
    # Each update repeats the evidence, and each cohort mate adds noise of its own.
    factor = math.sqrt(audit.updates_a_speaker / audit.channel.cohort)
    ceiling, low = (float(stats.norm.cdf(factor * s / 2)) for s in (one.estimate, one.lower_limit))
    if guarantee and factor * one.lower_limit > guarantee.separation:
        raise AuditError(
            f"The guarantee is false. Epsilon {guarantee.epsilon:g} lets a server tell two "
            f"recordings apart {guarantee.bound(0.5):.1%} of the time at most, but the measured "
            f"ceiling is {ceiling:.1%} (at least {low:.1%}, with 99.9% confidence). "
            f"{audit.channel.spec} adds less noise than it should."
        )
    return Limits(guarantee, guarantee.bound(chance) if guarantee else None, ceiling, warnings)


def measure_separation(
    channel: Channel, pair: tuple[Update, Update], seed: int, hardware: Hardware, progress: Progress
) -> Separation:
    """Of one client's update, by the better of two linear scores.

    Both updates get the same fresh noise in each draw. That leaves the noise in each one's spread,
    but takes it out of the distance between them, which few draws then measure well.
    """

    def sent(update: Update, draw: int) -> Update:
        draw_seed = derive_seed("ceiling", seed, draw)
        with seeded(draw_seed, hardware):
            return channel.alter_update(update, np.random.default_rng(draw_seed))

    directions = [_minus(*pair), _minus(*(sent(update, -1) for update in pair))]
    size = sum(tensor.numel() for tensor in pair[0].values())
    draws = int(np.clip(_VALUES_DRAWN / size, _LEAST_DRAWS, _MOST_DRAWS))
    scores = np.zeros((draws, len(pair), len(directions)))
    for draw in range(draws):
        scores[draw] = [_along(directions, sent(update, draw)) for update in pair]
        progress(draw + 1, draws, "measuring the ceiling")
    gaps, spreads = scores[:, 0] - scores[:, 1], scores.std(0, ddof=1)
    least_gap = abs(gaps.mean(0)) - stats.t.isf(_TAIL, draws - 1) * stats.sem(gaps)
    most_spread = spreads.max(0) * math.sqrt((draws - 1) / stats.chi2.ppf(_TAIL, draws - 1))
    return Separation(
        _best_ratio(abs(gaps.mean(0)), spreads.mean(0)), _best_ratio(least_gap, most_spread)
    )


def _flaw_in_the_sums(audit: Audit, received: Received, guarantee: Guarantee) -> str | None:
    if guarantee.cohort == 1:
        return None
    if received.failures:
        return "clients failed, so a sum lacked their share of the noise"
    speakers = audit.plan.split.speakers
    for keys in received.targets:
        if len({(speakers[sample], key) for sample, key in keys.items()}) < len(keys):
            return "a speaker is in one cohort twice. Lower --max-per-speaker"
    return None


def _separation(audit: Audit, received: Received, engine: Engine, progress: Progress) -> Separation:
    keys = {s: key for s, key in received.clearest.items() if s not in received.failures}
    attacks = audit.attacks
    featurizer = attacks.members.get(LINEAR, list(attacks.featurizers))[0]
    if audit.noise_free.stages == audit.channel.stages and _differ(keys, featurizer):
        return Separation(_CERTAIN, _CERTAIN)
    facts = list(keys.values()), audit.channel.identity, repr(audit.config.recipe), featurizer
    measure = partial(_measure, audit, engine, keys, featurizer, progress)
    return Store().remembered(digest("ceiling", code_digest(), facts), Separation, measure)


def _differ(keys: Keys, featurizer: str) -> bool:
    rows = (Store().features([key], featurizer).values for key in keys.values())
    first = next(rows)
    return any(not np.array_equal(first, row) for row in rows)


def _measure(
    audit: Audit, engine: Engine, keys: Keys, featurizer: str, progress: Progress
) -> Separation:
    """The store keeps no weights, so the two most distant updates are trained once more."""
    keys = {sample: keys[sample] for sample in sorted(keys, key=keys.__getitem__)[:_CANDIDATES]}
    features = load_stored(audit.attacks, list(keys.values()), featurizer).values
    distances = squareform(pdist(features)) - np.eye(len(keys))
    samples = np.array(list(keys))[list(np.unravel_index(distances.argmax(), distances.shape))]
    model, stages = audit.global_model(), audit.channel.on("audio", "model").stages
    training = Channel(tuple(replace(s, muted=s.acts_on("update")) for s in stages))
    conditions = replace(Conditions.of(audit, model, engine.hardware()), channel=training)
    hardware = engine.hardware().nearest()

    def update(sample: int) -> Update:
        inbox = Inbox(model, [], {}, silent, [Upload(conditions, (audit.plan.samples[sample],))])
        if (after := engine.run(inbox)) is None:
            reason = next(iter(inbox.failures.values()))
            raise AuditError(f"A client failed while the ceiling was measured: {reason}.")
        return on_device(_minus(dict(after), model.weights), hardware.device)

    pair = update(samples[0]), update(samples[1])
    return measure_separation(audit.channel, pair, audit.config.seed, hardware, progress)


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
