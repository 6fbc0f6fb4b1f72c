"""Federated training in this process, and the word errors of the model that comes of it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch

from clients.client import SimulatedClient
from experiments.studies.compare.utility import Rounds
from fedasr.defenses.channel import Channel, Stage
from fedasr.defenses.defense import Update
from fedasr.defenses.deployment import Deployment, ServerRule
from fedasr.defenses.privacy import Clip, LocalDp, add_noise
from fedasr.errors import InputError, UnusableUtterance
from fedasr.hardware.machine import detect_hardware
from fedasr.models.families import open_model
from fedasr.models.weights import RunningMean, Weights, on_device
from fedasr.options.audit import AuditConfig
from fedasr.planning.plan import CheckedUtterance, Sample
from fedasr.progress import Progress
from fedasr.statistics.wer import SCORING_VERSION, WordErrors, word_errors
from fedasr.storage.digests import derive_seed
from fedasr.storage.store import Store
from fedasr.training.global_model import GlobalModel
from fedasr.training.recipe import Recipe
from fedasr.training.task import Task
from server.schedule import Conditions

_ADAM = {"betas": (0.9, 0.99), "eps": 1e-12}


@dataclass(frozen=True)
class Training:
    channel: Channel
    recipe: Recipe
    rounds: Rounds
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
        noise = deployment.noise_in_mean(deviation, len(self.rounds))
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
    return Channel(stages), privacy.deviation


@dataclass(frozen=True)
class Measured:
    errors: WordErrors
    failed_updates: int = 0


class Federation:
    """Trains one model. Each measurement is stored, so a study resumes."""

    def __init__(self, config: AuditConfig, speakers: Sequence[Sequence[CheckedUtterance]]) -> None:
        self._seed, self.model = config.seed, open_model(config.model, config.language)
        self._hardware = detect_hardware(config.precision, config.device)
        self._client = SimulatedClient(config, [u for spoken in speakers for u in spoken])
        self._start: tuple[Channel, GlobalModel] | None = None
        self._trained: dict[str, tuple[Weights, int]] = {}

    def start(self, channel: Channel) -> GlobalModel:
        """W_g of the first round."""
        if self._start is None or self._start[0] != channel.on("model"):
            self._start = channel.on("model"), GlobalModel.build(self.model, channel, self._seed)
        return self._start[1]

    def values_sent(self, channel: Channel) -> int:
        start = self.start(channel)
        return sum(start.weights[name].numel() for name in start.trained)

    def key(self, channel: Channel, recipe: Recipe, *content: object) -> str:
        """Under which to store what is measured from the first W_g."""
        facts = self.start(channel).hash, self.model.settings_digest, recipe, self._hardware
        return Conditions(*facts, self._seed, 0, channel).key([SCORING_VERSION, *content])

    def untrained(self, heard: Sequence[CheckedUtterance]) -> WordErrors:
        def measure() -> WordErrors:
            return self._decode(Channel(), self.start(Channel()).weights, heard)

        key = self.key(Channel(), Recipe(), _spoken(heard))
        return Store().remembered(key, WordErrors, measure)

    def measure(
        self, training: Training, heard: Sequence[CheckedUtterance], progress: Progress
    ) -> Measured:
        """The last few models are kept, so that the best of them is not trained again to test."""
        schedule = [[sample.content for sample in samples] for samples in training.rounds]
        facts = schedule, training.server.model_dump(), training.noise, training.repeat
        name = self.key(training.channel, training.recipe, facts)

        def measure() -> Measured:
            if name not in self._trained:
                self._trained = dict(list(self._trained.items())[-2:])
                self._trained[name] = self._train(training, progress)
            trained, failed = self._trained[name]
            weights = {**self.start(training.channel).weights, **trained}
            return Measured(self._decode(training.channel, weights, heard), failed)

        key = self.key(training.channel, training.recipe, name, _spoken(heard))
        return Store().remembered(key, Measured, measure)

    def update(self, channel: Channel, recipe: Recipe, sample: Sample, weights: Weights) -> Update:
        """W_s - W_g of one client in the first round. Raises `UnusableUtterance`."""
        sent = self._sent(channel, recipe, sample, weights, 1)
        return {name: t - weights[name].to(t.device) for name, t in sent.items()}

    def _decode(
        self, channel: Channel, weights: Weights, heard: Sequence[CheckedUtterance]
    ) -> WordErrors:
        network = self._client.network(channel, weights)
        return word_errors(network, self.model, heard, self._hardware)

    def _train(self, training: Training, progress: Progress) -> tuple[Weights, int]:
        start, count, failed = self.start(training.channel), len(training.rounds), 0
        weights = dict(on_device(start.weights, self._hardware.device))
        trained = {name: weights[name].clone() for name in weights if name in start.trained}
        rule, guarantee = training.server, training.channel.guarantee
        optimizer = (
            torch.optim.Adam(trained.values(), fused=True, **_ADAM)  # type: ignore[arg-type]
            if rule.optimizer == "adam"
            else torch.optim.SGD(trained.values())
        )
        for number, samples in enumerate(training.rounds, start=1):
            progress(number - 1, count)
            mean, replies = self._mean(training, samples, weights | trained, number)
            failed += len(samples) - replies
            # A sum that lacks a share of the noise is never opened.
            if replies < (guarantee.cohort if guarantee else 1):
                continue
            if training.noise:
                seed = derive_seed("noise in the mean", self._seed, training.repeat, number)
                add_noise(mean, training.noise, np.random.default_rng(seed))
            for name, tensor in trained.items():
                tensor.grad = mean.pop(name).neg_()
            optimizer.param_groups[0]["lr"] = rule.rate_in(number, count)
            optimizer.step()
            optimizer.zero_grad()
        progress(count, count)
        return trained, failed

    def _mean(
        self, training: Training, samples: Sequence[Sample], weights: Weights, number: int
    ) -> tuple[Update, int]:
        """Also how many clients replied. All weigh the same, as they train on equally much."""
        mean = RunningMean(weights)
        for sample in samples:
            with suppress(UnusableUtterance):
                mean.add(self._sent(training.channel, training.recipe, sample, weights, number), 1)
        return mean.change(), int(mean.total_weight)

    def _sent(
        self, channel: Channel, recipe: Recipe, sample: Sample, weights: Weights, number: int
    ) -> Weights:
        handles = tuple(utterance.handle for utterance in sample.utterances)
        (reply,) = self._client.run(Task(handles, recipe, number, {"": channel.spec}), weights)
        return reply.weights


def _spoken(utterances: Sequence[CheckedUtterance]) -> list[tuple[str, str, str]]:
    return [(u.recording.digest, u.text, u.speaker) for u in utterances]
