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
from experiments.studies.recommend.study import (
    EVERY_WEIGHT,
    Kind,
    SimulatedSize,
    Study,
    subspace_kind,
)
from fedasr.defenses.after_training import length
from fedasr.defenses.deployment import Deployment, ServerRule
from fedasr.defenses.grammar import parse_spec
from fedasr.defenses.guarantee import epsilon_for
from fedasr.defenses.specs import Defenses, parse_defenses
from fedasr.errors import InputError, UnusableUtterance
from fedasr.options.studies import RecommendConfig
from fedasr.planning.plan import CheckedUtterance
from fedasr.progress import staged
from fedasr.results.recommendation import Trial
from fedasr.statistics.wer import WordErrors
from fedasr.storage.digests import store_key
from fedasr.training.local_training import LocalTraining
from server.engines.local import LocalEngine
from server.federation.runtime import Runtime, single_update
from server.training.federated import TrainingPlan

PROBES, MOST_RATES, _RATE_STEP = 8, 4, 2.5
_LARGEST_TURN = 10
"""An update of so many utterances holds more of what all speakers share, for the same noise."""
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
    """A factor on the utterances of one update."""

    def in_larger_turns(self) -> "Candidate":
        """Returns the candidate with the same speech in fewer updates, and so in fewer rounds."""
        asked = self.deployment
        updates = -(-asked.updates // _LARGEST_TURN)
        rounds = min(updates * asked.devices // asked.per_round, asked.rounds)
        fewer = asked.model_copy(update={"rounds": rounds})
        return replace(self, deployment=fewer, turn=asked.updates // updates)

    def simulated(self, size: SimulatedSize) -> SimulatedSize:
        """Returns the size at which larger updates take no more speech than `size` does."""
        updates = max(size.updates // self.turn, 1)
        rounds = min(size.rounds, self.deployment.rounds, updates)
        return SimulatedSize(rounds, min(updates // rounds, size.clients))

    def stand_in(self, size: SimulatedSize) -> "Candidate":
        """Returns smaller updates from a larger fleet, as few rounds bear only a low rate."""
        turn = min(size.updates // min(size.rounds, self.deployment.rounds), self.turn)
        # Local noise falls with the root of the fleet's size, and shared noise with its size.
        factor = (self.turn / turn) ** (1 if self.noise == "local" else 0.5)
        return replace(self, turn=turn, deployment=self.deployment.scaled(factor))


def privacy_spec(config: RecommendConfig, deployment: Deployment, norm: float, noise: str) -> str:
    """Composed over the cap on a device's updates, with no credit for sampling."""
    # Far below one in the number of devices, as delta is a chance that the promise fails.
    delta = 10.0 ** -min(max(math.ceil(math.log10(deployment.devices)) + 1, 5), 15)
    terms = f"epsilon={epsilon_for(0.5 + config.limit, delta):g},delta={delta:g},norm={norm:g}"
    terms += f",updates={deployment.updates}"
    if noise == "local" or deployment.cohort == 1:
        return f"local-dp:{terms}"
    summing = f"secure-agg:cohort={deployment.quorum},enrolled=true"
    return f"{summing}+distributed-dp:{terms},cohort={deployment.cohort}"


class Search:
    def __init__(self, study: Study, runtime: Runtime) -> None:
        self.study, self.config, self.split = study, study.config, study.split
        self.runtime, self.pricing, self.size = runtime, Pricing(study.config, runtime), study.size
        self.trials: dict[tuple[Candidate, bool], Trial] = {}
        self.failed_updates = 0
        self.diverged: list[str] = []
        """These trainings diverged when they were confirmed on the test speakers."""

    @cached_property
    def untrained(self) -> WordErrors:
        """On the validation speakers, and capped as a trial's errors are."""
        return self.pricing.untrained(self.split.validation).capped()

    def candidates(self) -> list[Candidate]:
        study, candidates = self.study, []
        for kind in study.kinds:
            with study.if_it_fits(kind.trains):
                candidates.append(self._candidate(kind))
        if study.tries_subspace:
            with study.if_it_fits("subspace"):
                candidates.append(self._candidate(subspace_kind(study, self.pricing)))
        # As large as leaves the final simulation enough rounds to measure it.
        turn = min(max(self.size.updates // _DISTANCE_ROUNDS, 1), _LARGEST_TURN)
        candidates = candidates or [self._candidate(EVERY_WEIGHT)]
        return [replace(each, turn=1 if self.config.utterances else turn) for each in candidates]

    def _candidate(self, kind: Kind) -> Candidate:
        """Raises `InputError` if the kind does not fit the model."""
        probe = self.pricing.conditions(self._defenses(kind.spec), LocalTraining("sgd", lr=1.0))
        samples = self.split.turns(PROBES, utterances=1).round(1)

        def measure() -> float:
            lengths = []
            for sample in samples:
                with suppress(UnusableUtterance):
                    update = single_update(self.runtime.engine, probe, sample)
                    lengths.append(float(length(update)))
            return statistics.median(list(filter(math.isfinite, lengths)) or [0.0])

        key = store_key("gradient", probe.key([sample.content for sample in samples]))
        if not (gradient := self.runtime.store.remembered(key, float, measure)):
            raise InputError("These weights get no gradient.")
        return Candidate(kind, self.config.deployment, gradient)

    def client(self, candidate: Candidate) -> tuple[LocalTraining, str]:
        steps = (self.config.utterances or 1) * candidate.turn
        if candidate.gradient is None:
            return LocalTraining("sgd", 1e-3, steps), ""
        client = LocalTraining("sgd", _rounded(_LOSS_STEP / candidate.gradient**2), steps)
        norm = _norm(candidate.gradient, steps)
        if candidate.noise == "none":
            return client, f"clip:norm={norm:g}"
        return client, privacy_spec(self.config, candidate.deployment, norm, candidate.noise)

    def server(self, candidate: Candidate, size: SimulatedSize) -> ServerRule:
        """For the simulated rounds. Fewer rounds or clients bear only a shorter way."""
        # Under local DP it is the noise that limits the way, and that is alike at every size.
        share = 1 if candidate.noise == "local" else size.clients / self.size.clients
        # On one client's update, Adam steps by its signs, and bears far less than on a mean.
        whole = ServerRule(rate=_ADAM_DISTANCE * share, optimizer="adam", decays=True)
        if gradient := candidate.gradient:
            client, spec = self.client(candidate)
            distance = _DISTANCE
            # Under more noise, a model has to stay nearer to where it started.
            if privacy := parse_defenses(spec).privacy:
                noise = candidate.deployment.noise_in_mean(privacy.deviation, 1) / privacy.norm
                distance *= min(_DISTANCE_NOISE / noise, 1) ** 0.75
            rate = distance / gradient / _norm(gradient, client.steps)
            whole = ServerRule(rate=rate * math.sqrt(share), decays=True)
        rule = whole.stretched(1, candidate.simulated(size).rounds)
        rate = rule.rate * math.sqrt(min(size.rounds / _DISTANCE_ROUNDS, 1)) * candidate.boost
        return rule.model_copy(update={"rate": _rounded(rate)})

    def errors(
        self,
        chosen: Candidate,
        size: SimulatedSize,
        tested: Sequence[CheckedUtterance],
        repeat: int = 0,
    ) -> WordErrors:
        plan = self._plan(chosen, size, repeat)
        trains = "undefended" if chosen.noise == "none" else chosen.kind.trains
        stage = f"{trains}, {chosen.deployment.per_round:,} a round, rate {plan.server.rate:g}"
        measured = self.pricing.measure(plan, tested, staged(self.runtime.progress, stage))
        self.failed_updates = max(self.failed_updates, measured.failed_updates)
        if measured.diverged and tested is self.split.test:
            self.diverged.append(stage)
        return measured.errors

    def public_errors(self, plain: Candidate) -> WordErrors:
        """On the test speakers, after the server has trained by itself as `plain` does."""
        plan, public = self._plan(plain, self.size, repeat=0), self.study.public
        plan = replace(plan, turns=replace(plan.turns, speakers=[[u] for u in public]))
        alone = replace(self.runtime, engine=LocalEngine(self.config.clients, public))
        progress = staged(self.runtime.progress, "public speech alone")
        measured = Pricing(self.config, alone).measure(plan, self.split.test, progress)
        if measured.diverged:
            self.diverged.append("public speech alone")
        return measured.errors

    def _plan(self, candidate: Candidate, size: SimulatedSize, repeat: int) -> TrainingPlan:
        (client, spec), (rounds, clients) = self.client(candidate), candidate.simulated(size)
        turns = self.split.turns(clients, client.steps, repeat)
        defenses = self._defenses(f"{candidate.kind.spec}+{spec}")
        server = self.server(candidate, size)
        plan = TrainingPlan(defenses, client, turns, rounds, server, repeat=repeat)
        return plan.at_scale(candidate.deployment)

    def trial(self, candidate: Candidate, is_final: bool = False) -> Trial:
        """On so few words one decoding loop would decide, so the errors are capped."""
        if (candidate, is_final) not in self.trials:
            size = self.size if is_final else self.study.search_size
            tried = candidate if is_final else candidate.stand_in(size)
            errors = self.errors(tried, size, self.split.validation).capped()
            client, spec = self.client(candidate)
            defense = "none" if candidate.noise == "none" else parse_spec(spec).steps[-1].name
            self.trials[candidate, is_final] = Trial(
                trains=candidate.kind.trains,
                defense=defense,
                deployment=candidate.deployment,
                clients=size.clients,
                utterances=client.steps,
                server=self.server(tried, size),
                cost=cost_of([errors], self.untrained),
            )
        return self.trials[candidate, is_final]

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

    def undefended(self) -> Candidate:
        """With Adam on the server. Where that gains nothing, also with clipped steps."""
        tried = [self.tuned(Candidate(EVERY_WEIGHT, self.config.deployment, None, "none"))]
        if not self.trial(tried[0]).cost.is_clear:
            tried.append(self.tuned(replace(self._candidate(EVERY_WEIGHT), noise="none")))
        return self.best(tried)

    def untrusting(self, summed: Candidate) -> Candidate:
        """Returns the same kind under local DP, in fewer and larger updates."""
        return self.tuned(replace(summed, noise="local", boost=1.0).in_larger_turns())

    def _defenses(self, spec: str) -> Defenses:
        return parse_defenses(spec, layout=self.pricing.model.layout)


def _norm(gradient: float, steps: int) -> float:
    return _rounded(_CLIPPED_TO * _LOSS_STEP / gradient * math.sqrt(steps))


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
