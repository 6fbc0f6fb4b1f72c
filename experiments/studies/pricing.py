"""What a defense costs: a small federation with a deployment's noise, and its word errors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedasr.defenses.channel import Channel, Stage
from fedasr.defenses.defense import Update
from fedasr.defenses.deployment import Deployment, ServerRule
from fedasr.defenses.privacy import Clip, LocalDp, add_noise
from fedasr.errors import InputError
from fedasr.models.families import open_model
from fedasr.options.base import Options
from fedasr.planning.held_out import Turns
from fedasr.planning.plan import CheckedUtterance
from fedasr.progress import Progress
from fedasr.statistics.wer import SCORING_VERSION, WordErrors, word_errors
from fedasr.storage.digests import derive_seed
from fedasr.training.global_model import GlobalModel
from fedasr.training.local_training import LocalTraining
from server.federation.inbox import Inbox
from server.federation.loop import Federation, Observer, taking_turns
from server.federation.runtime import Runtime
from server.federation.uploads import Conditions
from server.strategies.fedadam import FedAdam
from server.strategies.fedavg import FedAvg
from server.strategies.strategy import Strategy


@dataclass(frozen=True)
class Training:
    channel: Channel
    local_training: LocalTraining
    turns: Turns
    rounds: int
    server: ServerRule
    noise: float = 0.0
    """The deviation of what is added to each round's mean, in place of the devices' own noise."""
    repeat: int = 0
    """Draws that noise anew."""

    def at_scale(self, deployment: Deployment) -> "Training":
        """These few clients only clip, and their mean gets the deployment's noise.

        That is what pfl-research does with `noise_cohort_size`.
        """
        channel, deviation = without_device_noise(self.channel)
        noise = deployment.noise_in_mean(deviation, self.rounds)
        if (guarantee := self.channel.guarantee) and guarantee.cohort > 1:
            noise /= math.sqrt(max(1 - deployment.halted, 1 / deployment.rounds))
        return replace(self, channel=channel, noise=noise)


def without_device_noise(channel: Channel) -> tuple[Channel, float]:
    """The same clipping, and the deviation of the noise that each device would add to it."""
    on_update = channel.on("update").stages
    if any(isinstance(stage.defense, LocalDp) for stage in on_update[:-1]):
        raise InputError(
            "A deployment can be priced only where the noise comes last, and once. "
            f"It does not in {channel.spec}."
        )
    if not (privacy := channel.privacy):
        return channel, 0.0
    clip = Stage(f"clip:norm={privacy.norm}", Clip(norm=privacy.norm))
    stages = tuple(clip if stage.defense is privacy else stage for stage in channel.stages)
    return Channel(stages, guard=channel.guard), privacy.deviation


class _WithNoise(Strategy):
    def __init__(self, strategy: Strategy, deviation: float, *seed: int) -> None:
        super().__init__()
        self._strategy, self._deviation, self._seed = strategy, deviation, seed

    def step(self, mean: Update, number: int) -> Update:
        if self._deviation:
            seed = derive_seed("noise in the mean", *self._seed, number)
            add_noise(mean, self._deviation, np.random.default_rng(seed))
        return self._strategy.step(mean, number)


class _Failures(Observer):
    count = 0

    def sees(self, number: int, model: GlobalModel | None, inbox: Inbox) -> None:
        self.count += len(inbox.failures)


@dataclass(frozen=True)
class Measured:
    errors: WordErrors
    failed_updates: int = 0


class Pricing:
    """A pricing trains one model in many ways, and measures the word errors of each.

    Each measurement is stored, so a study resumes.
    """

    def __init__(self, config: Options, runtime: Runtime) -> None:
        self._config, self.runtime = config, runtime
        self.model = open_model(config.model, config.language)
        self._start: tuple[Channel, GlobalModel] | None = None
        self._trained: dict[str, tuple[GlobalModel, int]] = {}

    def conditions(self, channel: Channel, local_training: LocalTraining) -> Conditions:
        """Of a device in the first round."""
        if self._start is None or self._start[0] != channel.on("model"):
            self._start = (
                channel.on("model"),
                GlobalModel.build(self.model, channel, self._config.seed),
            )
        hardware = self.runtime.engine.hardware()
        return Conditions.of(
            self._config, self.model, self._start[1], local_training, channel, hardware
        )

    def values_sent(self, channel: Channel) -> int:
        start = self.conditions(channel, LocalTraining()).sent
        return sum(start.weights[name].numel() for name in start.trained)

    def untrained(self, tested: Sequence[CheckedUtterance]) -> WordErrors:
        start = self.conditions(Channel(), LocalTraining())
        key = start.key(_spoken(tested))
        return self.runtime.store.computed_once(
            key, WordErrors, lambda: self._decode(start, start.sent, tested)
        )

    def measure(
        self, training: Training, tested: Sequence[CheckedUtterance], progress: Progress
    ) -> Measured:
        """The last few models are kept, so that the best of them is not trained again to test."""
        start, rule = self.conditions(training.channel, training.local_training), training.server
        name = start.key(
            training.turns.identity,
            training.rounds,
            rule.model_dump(),
            training.noise,
            training.repeat,
        )

        def measure() -> Measured:
            if name not in self._trained:
                self._trained = dict(list(self._trained.items())[-2:])
                self._trained[name] = self.train(start, training, progress)
            trained, failed = self._trained[name]
            return Measured(self._decode(start, trained, tested), failed)

        return self.runtime.store.computed_once(start.key(name, _spoken(tested)), Measured, measure)

    def _decode(
        self, start: Conditions, weights: GlobalModel, tested: Sequence[CheckedUtterance]
    ) -> WordErrors:
        network, hardware = start.for_scoring(self.model, weights)
        return word_errors(network, self.model, tested, hardware)

    def train(
        self, start: Conditions, training: Training, progress: Progress
    ) -> tuple[GlobalModel, int]:
        """Returns the final model, and how many updates failed."""
        rule, guarantee, failures = training.server, training.channel.guarantee, _Failures()
        kind = FedAdam if rule.optimizer == "adam" else FedAvg
        strategy = kind(lambda number: rule.rate_in(number, training.rounds))
        federation = Federation(
            self.model,
            start,
            training.rounds,
            taking_turns(training.turns),
            self.runtime.engine,
            strategy=_WithNoise(strategy, training.noise, start.seed, training.repeat),
            least_replies=guarantee.cohort if guarantee else 1,
            progress=progress,
        )
        return federation.run([failures]), failures.count


def _spoken(utterances: Sequence[CheckedUtterance]) -> object:
    return SCORING_VERSION, [(u.recording.digest, u.text, u.speaker) for u in utterances]
