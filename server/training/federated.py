"""A federation that is run for its model. `train`, `compare` and `recommend` all train here."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pydantic import BaseModel

from fedasr.corpora.audio import read_audio
from fedasr.defenses.after_training import Clip, LocalDp, add_noise
from fedasr.defenses.defense import Update
from fedasr.defenses.deployment import Deployment, ServerRule
from fedasr.defenses.specs import Channel, Stage
from fedasr.errors import AuditError, InputError, UnusableUtterance
from fedasr.hardware.machine import Hardware
from fedasr.models.model import Model
from fedasr.models.weights import all_finite
from fedasr.planning.held_out import Turns
from fedasr.planning.plan import CheckedUtterance
from fedasr.progress import Progress, silent
from fedasr.statistics.wer import WordErrors, word_errors
from fedasr.storage.digests import derive_seed
from fedasr.training.global_model import GlobalModel
from fedasr.training.local_training import LocalTraining
from fedasr.training.loop import train
from server.federation.checkpoint import Checkpoint
from server.federation.inbox import Inbox
from server.federation.loop import Federation, Noting, Observer, Round
from server.federation.runtime import Engine
from server.federation.uploads import Conditions, Upload
from server.strategies import FedAdam, FedAvg, Strategy

_PROBES = 2
"""The last W_g is sent to no device, so the server tries it on so many utterances."""


class Diverged(AuditError):
    """This error means that training made the weights, or the losses under them, not finite."""

    def __init__(self, number: int, sign: str) -> None:
        super().__init__(f"Training diverged by round {number}: {sign}.")


@dataclass(frozen=True)
class TrainingPlan:
    """A training plan says who trains in each round, how, and how the server steps."""

    channel: Channel
    local_training: LocalTraining
    turns: Turns
    rounds: int
    server: ServerRule
    noise: float = 0.0
    """The deviation of what is added to each round's mean, in place of the devices' own noise."""
    repeat: int = 0
    """Another number draws that noise anew."""

    @property
    def least_replies(self) -> int:
        return self.channel.guarantee.cohort if self.channel.guarantee else 1

    def at_scale(self, deployment: Deployment) -> "TrainingPlan":
        """These few clients only clip, and their mean gets the deployment's noise.

        That is what pfl-research does with `noise_cohort_size`.
        """
        channel, deviation = without_device_noise(self.channel)
        noise = deployment.noise_in_mean(deviation, self.rounds)
        if self.least_replies > 1:
            noise /= math.sqrt(max(1 - deployment.halted, 1 / deployment.rounds))
        return replace(self, channel=channel, noise=noise)


def without_device_noise(channel: Channel) -> tuple[Channel, float]:
    """Returns the same clipping, and the deviation of the noise that each device would add."""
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


@dataclass(frozen=True)
class Scorer:
    """A scorer measures any W_g of a federation, on hardware that is near to the devices'."""

    model: Model
    start: Conditions

    def word_errors(self, weights: GlobalModel, speech: Sequence[CheckedUtterance]) -> WordErrors:
        return word_errors(self._network(weights), self.model, speech, self._hardware)

    def losses(
        self, weights: GlobalModel, speech: Sequence[CheckedUtterance], progress: Progress = silent
    ) -> np.ndarray:
        """Returns the loss of each utterance, or NaN where that is not finite."""
        model, network = self.model, self._network(weights)
        scoring, losses = LocalTraining(steps=0, mode="eval"), np.full(len(speech), np.nan)
        for done, utterance in enumerate(speech):
            progress(done, len(speech), "testing membership")
            samples = read_audio(utterance).at_rate(model.sample_rate)
            example = model.example(samples, utterance.text)
            with suppress(UnusableUtterance):
                losses[done] = train(model, network, [example], scoring, self._hardware, 0)
        return losses

    def was_finite(self, speech: Sequence[CheckedUtterance]) -> np.ndarray:
        """A loss that is not finite even under the first W_g is the fault of its utterance."""
        return np.isfinite(self.losses(self.start.sent, speech))

    @property
    def _hardware(self) -> Hardware:
        return self.start.hardware.nearest(self.start.hardware.precision)

    def _network(self, weights: GlobalModel) -> Any:
        network = weights.network(self.model, self.start.channel, self.start.seed)
        return network.to(self._hardware.device)


class Tally(BaseModel):
    """A tally records the updates that did not enter the model."""

    failures: Counter[str] = Counter()
    """This counts the updates that failed, by reason."""
    dropped_rounds: int = 0
    """These rounds had replies, but too few to hold all of the noise."""
    lost: list[int] = []
    """These are the places, as `Turns` counts them, of all updates that failed or were dropped."""


@dataclass(frozen=True)
class Trained:
    plan: TrainingPlan
    scorer: Scorer
    final: GlobalModel
    tally: Tally


def train_federated(
    plan: TrainingPlan,
    scorer: Scorer,
    engine: Engine,
    progress: Progress,
    observers: Sequence[Observer] = (),
    checkpoint: Checkpoint | None = None,
) -> Trained:
    """Trains from the scorer's first W_g. Raises `Diverged`, before any observer sees that W_g."""

    def devices(round_: Round) -> list[Upload]:
        samples = plan.turns.round(round_.conditions.round)
        return [Upload(round_.conditions, (sample,)) for sample in samples]

    watch = _Watch(plan, scorer)
    federation = Federation(
        scorer.model,
        replace(scorer.start, channel=plan.channel, local_training=plan.local_training),
        plan.rounds,
        devices,
        engine,
        strategy=_PlannedStrategy(plan, scorer.start.seed),
        least_replies=plan.least_replies,
        checkpoint=checkpoint,
        progress=progress,
    )
    final = federation.run([watch, *observers])
    return Trained(plan, scorer, final, watch.notes)


class _PlannedStrategy(Strategy):
    def __init__(self, plan: TrainingPlan, seed: int) -> None:
        kind = FedAdam if plan.server.optimizer == "adam" else FedAvg
        self._strategy = kind(lambda number: plan.server.rate_in(number, plan.rounds))
        self._plan, self._seed, self.state = plan, seed, self._strategy.state

    def step(self, mean: Update, number: int) -> Update:
        if self._plan.noise:
            seed = derive_seed("noise in the mean", self._seed, self._plan.repeat, number)
            add_noise(mean, self._plan.noise, np.random.default_rng(seed))
        return self._strategy.step(mean, number)


class _Watch(Noting[Tally]):
    """This observer keeps the tally, and stops a training that diverges."""

    def __init__(self, plan: TrainingPlan, scorer: Scorer) -> None:
        self._plan, self._scorer, self.notes = plan, scorer, Tally()

    def sees(self, number: int, model: GlobalModel | None, inbox: Inbox) -> None:
        assert model
        if not all_finite(model.weights[name] for name in model.trained):
            raise Diverged(number, "the weights are not finite")
        self._check_devices(number, inbox)
        if number == self._plan.rounds:
            self._check_losses(number, model)
        is_dropped = inbox.replies < self._plan.least_replies
        if is_dropped and inbox.replies:
            self.notes.dropped_rounds += 1
        self.notes.failures.update(failure.text for failure in inbox.failed.values())
        for place, upload in zip(self._plan.turns.places(number), inbox.averaged, strict=True):
            if is_dropped or upload.key in inbox.failed:
                self.notes.lost.append(place)

    def _check_devices(self, number: int, inbox: Inbox) -> None:
        """A few devices that overflow are only failures, as the model goes on without them."""
        failed = [upload for upload in inbox.averaged if upload.key in inbox.failed]
        broken = [upload for upload in failed if inbox.failed[upload.key].code == "not-finite"]
        if 2 * len(broken) < len(inbox.averaged):
            return
        for upload in broken:
            if self._scorer.was_finite(upload.samples[0].utterances).all():
                raise Diverged(number, inbox.failed[upload.key].text)

    def _check_losses(self, number: int, model: GlobalModel) -> None:
        probes = [spoken[0] for spoken in self._plan.turns.speakers[:_PROBES]]
        broken = np.isnan(self._scorer.losses(model, probes))
        if broken.any() and self._scorer.was_finite(probes)[broken].any():
            raise Diverged(number, "the loss is not finite")
