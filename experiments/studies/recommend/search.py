"""Trying recipes in a small simulation. Only the validation speakers are scored here."""

import math
import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from experiments.studies.pricing import Pricing
from experiments.studies.recommend.costs import cost_of
from experiments.studies.recommend.kinds import EVERY_WEIGHT, Kind
from fedasr.defenses.after_training import LocalDp, length
from fedasr.defenses.deployment import Deployment, ServerRule
from fedasr.defenses.grammar import parse_spec
from fedasr.defenses.guarantee import epsilon_for
from fedasr.defenses.specs import Channel, parse_channel
from fedasr.errors import InputError, UnusableUtterance
from fedasr.options.studies import RecommendConfig
from fedasr.planning.held_out import UtilitySplit
from fedasr.planning.plan import CheckedUtterance
from fedasr.progress import staged
from fedasr.results.recommendation import Trial
from fedasr.statistics.wer import WordErrors
from fedasr.storage.digests import store_key
from fedasr.training.local_training import LocalTraining
from server.engines.local import LocalEngine
from server.federation.runtime import Runtime, single_update
from server.training.federated import TrainingPlan

SMALLER = 4
"""The search has so many times fewer clients a round than the final simulation."""
PROBES, MOST_RATES, _RATE_STEP = 8, 4, 2.5
_LARGEST_TURN = 10
"""Under local DP, one update may take the place of so many."""
# Where a search starts: all steps together, times the length of a gradient. That product means the
# same for any choice of weights. It holds up to this noise in the mean, and from so many rounds.
_DISTANCE, _DISTANCE_NOISE, _DISTANCE_ROUNDS = 40.0, 1.6e-3, 64
_ADAM_DISTANCE = 1.2e-3
# A client's step lowers its loss by about this much. It is then clipped to this share of itself,
# so that updates still fill the norm when they have shrunk.
_LOSS_STEP, _CLIPPED_TO = 0.1, 0.25


@dataclass(frozen=True)
class Candidate:
    kind: Kind
    deployment: Deployment
    gradient: float | None
    """A typical length at W_g, which sets the scale of the rates. Adam needs none."""
    noise: Literal["none", "shared", "local"] = "shared"
    boost: float = 1.0
    """A factor on the server's rate."""
    turn: int = 1
    """A factor on the utterances of one update. The rounds are so many times fewer."""

    def in_larger_turns(self) -> "Candidate":
        """The noise in the end is the same, but a clipped update holds more of what all share."""
        asked = self.deployment
        updates = -(-asked.updates // _LARGEST_TURN)
        rounds = min(updates * asked.devices // asked.per_round, asked.rounds)
        fewer = asked.model_copy(update={"rounds": rounds})
        return replace(self, deployment=fewer, turn=asked.updates // updates)

    def in_turns_of(self, turn: int) -> "Candidate":
        """A stand-in with shorter turns. More devices then hold the same amount of speech."""
        return replace(self, turn=turn, deployment=self.deployment.scaled(self.turn / turn))


@dataclass(frozen=True)
class Size:
    rounds: int
    clients: int

    @classmethod
    def of(cls, config: RecommendConfig, split: UtilitySplit) -> "Size":
        rounds = min(config.rounds, config.simulated_updates // SMALLER)
        most = min(config.per_round, len(split.training))
        return cls(rounds, min(config.simulated_updates // rounds, most))

    @property
    def searching_clients(self) -> int:
        return max(self.clients // SMALLER, 1)


def privacy_spec(config: RecommendConfig, deployment: Deployment, norm: float, local: bool) -> str:
    """Composed over the cap on a device's updates, with no credit for sampling."""
    # Far below one in the number of devices, as delta is a chance that the promise fails.
    delta = 10.0 ** -min(max(math.ceil(math.log10(deployment.devices)) + 1, 5), 15)
    terms = f"epsilon={epsilon_for(0.5 + config.limit, delta):g},delta={delta:g},norm={norm:g}"
    terms += f",updates={deployment.updates}"
    if local or deployment.cohort == 1:
        return f"local-dp:{terms}"
    return f"distributed-dp:{terms},cohort={deployment.cohort}"


class Search:
    def __init__(self, config: RecommendConfig, split: UtilitySplit, runtime: Runtime) -> None:
        self._config, self._split, self._runtime = config, split, runtime
        self.pricing = Pricing(config, runtime)
        self.size = Size.of(config, split)
        self.trials: dict[tuple[Candidate, int], Trial] = {}
        self.failed_updates = 0
        self.diverged: list[str] = []
        """These trainings diverged when they were confirmed on the test speakers."""

    @cached_property
    def untrained(self) -> WordErrors:
        """On the validation speakers, and capped as a trial's errors are."""
        return self.pricing.untrained(self._split.validation).capped()

    def candidate(self, kind: Kind) -> Candidate:
        """Raises `InputError` if the kind does not fit the model."""
        probe = self.pricing.conditions(self._channel(kind.spec), LocalTraining("sgd", lr=1.0))
        samples = self._split.turns(PROBES, utterances=1).round(1)

        def measure() -> float:
            lengths = []
            for sample in samples:
                with suppress(UnusableUtterance):
                    update = single_update(self._runtime.engine, probe, sample)
                    lengths.append(float(length(update)))
            return statistics.median(list(filter(math.isfinite, lengths)) or [0.0])

        key = store_key("gradient", probe.key([sample.content for sample in samples]))
        if not (gradient := self._runtime.store.remembered(key, float, measure)):
            raise InputError("These weights get no gradient.")
        return Candidate(kind, self._config.deployment, gradient)

    def client(self, candidate: Candidate) -> tuple[LocalTraining, str]:
        steps = self._config.utterances * candidate.turn
        if candidate.gradient is None:
            return LocalTraining("sgd", 1e-3, steps), ""
        lr = _rounded(_LOSS_STEP / candidate.gradient**2)
        norm = _norm(candidate.gradient, steps)
        if candidate.noise == "none":
            return LocalTraining("sgd", lr, steps), f"clip:norm={norm:g}"
        spec = privacy_spec(self._config, candidate.deployment, norm, candidate.noise == "local")
        return LocalTraining("sgd", lr, steps), spec

    def server(self, candidate: Candidate, clients: int) -> ServerRule:
        """For the simulated rounds. Fewer rounds or clients bear only a shorter way."""
        # Under local DP it is the noise that limits the way, and that is alike at every size.
        share = 1 if candidate.noise == "local" else clients / self.size.clients
        # On one client's update, Adam steps by its signs, and bears far less than on a mean.
        whole = ServerRule(rate=_ADAM_DISTANCE * share, optimizer="adam", decays=True)
        if gradient := candidate.gradient:
            client, spec = self.client(candidate)
            distance = _distance(parse_channel(spec).privacy, candidate.deployment)
            rate = distance / gradient / _norm(gradient, client.steps)
            whole = ServerRule(rate=rate * math.sqrt(share), decays=True)
        rule = whole.stretched(1, self.simulated(candidate, clients).rounds)
        rate = rule.rate * math.sqrt(min(self.size.rounds / _DISTANCE_ROUNDS, 1)) * candidate.boost
        return rule.model_copy(update={"rate": _rounded(rate)})

    def simulated(self, candidate: Candidate, clients: int) -> Size:
        """In larger turns, no more utterances are trained on than by so many `clients` a round."""
        updates = max(self.size.rounds * clients // candidate.turn, 1)
        rounds = min(self.size.rounds, candidate.deployment.rounds, updates)
        return Size(rounds, min(updates // rounds, clients))

    def errors(
        self,
        candidate: Candidate,
        clients: int,
        tested: Sequence[CheckedUtterance],
        repeat: int = 0,
    ) -> WordErrors:
        training = self._training(candidate, clients, repeat)
        trains = "undefended" if candidate.noise == "none" else candidate.kind.trains
        stage = (
            f"{trains}, {candidate.deployment.per_round:,} a round, rate {training.server.rate:g}"
        )
        measured = self.pricing.measure(training, tested, staged(self._runtime.progress, stage))
        self.failed_updates = max(self.failed_updates, measured.failed_updates)
        if measured.diverged and tested is self._split.test:
            self.diverged.append(stage)
        return measured.errors

    def public_errors(self, plain: Candidate, public: Sequence[CheckedUtterance]) -> WordErrors:
        """On the test speakers, after the server has trained by itself as `plain` does."""
        training = self._training(plain, self.size.clients, repeat=0)
        training = replace(training, turns=replace(training.turns, speakers=[[u] for u in public]))
        alone = replace(self._runtime, engine=LocalEngine(self._config.clients, public))
        progress = staged(self._runtime.progress, "public speech alone")
        measured = Pricing(self._config, alone).measure(training, self._split.test, progress)
        if measured.diverged:
            self.diverged.append("public speech alone")
        return measured.errors

    def _training(self, candidate: Candidate, clients: int, repeat: int) -> TrainingPlan:
        client, spec = self.client(candidate)
        size = self.simulated(candidate, clients)
        turns = self._split.turns(size.clients, client.steps, repeat)
        channel = self._channel(f"{candidate.kind.spec}+{spec}")
        server = self.server(candidate, clients)
        training = TrainingPlan(channel, client, turns, size.rounds, server, repeat=repeat)
        return training.at_scale(candidate.deployment)

    def trial(self, candidate: Candidate, clients: int | None = None) -> Trial:
        """On so few words one runaway would decide, so the errors are capped."""
        clients, tested = clients or self.size.searching_clients, self._split.validation
        if (candidate, clients) not in self.trials:
            # A few long turns would leave too few rounds, and those bear only a low rate.
            rounds = min(self.size.rounds, candidate.deployment.rounds)
            turn = min(self.size.rounds * clients // rounds, candidate.turn)
            tried = candidate.in_turns_of(turn) if turn < candidate.turn else candidate
            errors = self.errors(tried, clients, tested).capped()
            client, spec = self.client(candidate)
            defense = "none" if candidate.noise == "none" else parse_spec(spec).steps[0].name
            self.trials[candidate, clients] = Trial(
                trains=candidate.kind.trains,
                defense=defense,
                deployment=candidate.deployment,
                clients=self.simulated(tried, clients).clients,
                utterances=client.steps,
                server=self.server(tried, clients),
                cost=cost_of([errors], self.untrained),
            )
        return self.trials[candidate, clients]

    def validation_wer(self, candidate: Candidate) -> float:
        """At the final size, where a recipe with larger turns needs no stand-in."""
        return self.errors(candidate, self.size.clients, self._split.validation).capped().rate

    def best(self, candidates: Sequence[Candidate]) -> Candidate:
        return min(candidates, key=lambda candidate: self.trial(candidate).cost.wer)

    def tuned(self, start: Candidate) -> Candidate:
        """The server's rate goes up while that helps, and otherwise down."""
        tried = [start]
        for step in (_RATE_STEP, 1 / _RATE_STEP):
            edge = start
            while len(tried) < MOST_RATES and self.best(tried) == edge:
                tried.append(edge := replace(edge, boost=edge.boost * step))
        return self.best(tried)

    def is_at_an_end(self, candidate: Candidate) -> bool:
        """Whether no higher, or no lower, rate was tried."""
        others = (each for each, _ in self.trials)
        boosts = [o.boost for o in others if replace(o, boost=candidate.boost) == candidate]
        return candidate.boost in (min(boosts), max(boosts))

    def undefended(self) -> Candidate:
        """With Adam on the server. Where that gains nothing, also with clipped steps."""
        tried = [self.tuned(Candidate(EVERY_WEIGHT, self._config.deployment, None, "none"))]
        if not self.trial(tried[0]).cost.is_clear:
            tried.append(self.tuned(replace(self.candidate(EVERY_WEIGHT), noise="none")))
        return self.best(tried)

    def untrusting(self, candidates: Sequence[Candidate]) -> Candidate:
        """The best of these under local DP, in fewer and larger turns."""
        alone = (replace(each, noise="local", boost=1.0) for each in candidates)
        return self.tuned(self.best([each.in_larger_turns() for each in alone]))

    def _channel(self, spec: str) -> Channel:
        return parse_channel(spec, layout=self.pricing.model.layout)


def _norm(gradient: float, steps: int) -> float:
    return _rounded(_CLIPPED_TO * _LOSS_STEP / gradient * math.sqrt(steps))


def _distance(privacy: LocalDp | None, deployment: Deployment) -> float:
    """Under more noise, a model has to stay nearer to where it started."""
    if privacy is None:
        return _DISTANCE
    noise = deployment.noise_in_mean(privacy.deviation, rounds=1) / privacy.norm
    return _DISTANCE * min(_DISTANCE_NOISE / noise, 1) ** 0.75


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
