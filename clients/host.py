"""A node that hosts many simulated speakers, and trains for one of them at a time."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import cycle
from typing import Any

import numpy as np

from fedasr.audio import read_audio
from fedasr.config import AuditConfig
from fedasr.corpora.records import Utterance
from fedasr.defenses.catalog import parse_defenses
from fedasr.defenses.stack import Stack
from fedasr.digests import derive_seed, digest
from fedasr.errors import UnusableUtterance
from fedasr.models.checkpoint import Checkpoint
from fedasr.models.weights import RunningMean, Weights, load_weights, trainable_weights
from fedasr.training.hardware import detect_hardware, prepare_process, trim_freed_memory
from fedasr.training.local import train
from fedasr.training.task import Reply, Task

_TRIM_EVERY = 16


class Host:
    """Nothing carries over from one speaker to the next: each starts from the weights sent."""

    def __init__(self, config: AuditConfig, utterances: Iterable[Utterance]) -> None:
        prepare_process(config.threads)
        self._seed = config.seed
        self._hardware = detect_hardware(config.precision, config.device)
        self._checkpoint = Checkpoint(config.model, config.language)
        self._utterances = {utterance.handle: utterance for utterance in utterances}
        self._served = 0
        self._defenses = cache(parse_defenses)
        self._loaded: tuple[Stack, Any] | None = None
        self._last: tuple[str, Reply] | None = None
        """The training whose result the network still holds."""

    def run(self, task: Task, global_weights: Weights) -> Reply:
        """The reply's weights are valid until the next call."""
        self._served += 1
        if self._served % _TRIM_EVERY == 0:
            trim_freed_memory()
        if len(task.members) == 1:
            return self._reply(task.members[0], task, global_weights)
        # Secure aggregation, simulated as ideal: only the cohort's mean leaves the node.
        mean, losses = RunningMean(global_weights), []
        for handles in task.members:
            reply = self._reply(handles, task, global_weights)
            mean.add(reply.weights, reply.examples)
            losses.append(reply.loss)
        return Reply(mean.finish(), sum(map(len, task.members)), sum(losses) / len(losses))

    def network(self, defenses: Stack, weights: Weights) -> Any:
        """The network under these defenses, with these weights."""
        self._last = None
        if self._loaded is None or self._loaded[0] != defenses.on("model"):
            self._loaded = None
            network = self._checkpoint.load(self._seed)
            defenses.alter_model(network, self._seed)
            self._loaded = defenses.on("model"), network.to(self._hardware.device)
            self._buffers = {name: buffer.clone() for name, buffer in network.named_buffers()}
        network = self._loaded[1]
        load_weights(network, weights)
        for name, buffer in network.named_buffers():
            buffer.copy_(self._buffers[name])
        return network

    def _reply(self, handles: Sequence[str], task: Task, global_weights: Weights) -> Reply:
        if not all(handle in self._utterances for handle in handles):
            raise UnusableUtterance("the client's corpus does not have it")
        defenses, family = self._defenses(task.defense), self._checkpoint.family
        speech = [(read_audio(u), u.text) for u in map(self._utterances.__getitem__, handles)]
        content = [(audio.recording.digest, text) for audio, text in speech]

        def generator(step: str) -> np.random.Generator:
            return np.random.default_rng(int(digest(step, self._seed, task.round, content), 16))

        training = digest(task.training or task.id, handles)
        if self._last is None or self._last[0] != training:
            rng, rate = generator("audio"), family.sample_rate
            examples = [
                family.example(defenses.alter_audio(audio.at_rate(rate), rate, rng), text)
                for audio, text in speech
            ]
            network = self.network(defenses, global_weights)
            seed = derive_seed(self._seed, task.round, content)
            loss = train(network, cycle(examples), task.recipe, self._hardware, seed)
            self._last = training, Reply(trainable_weights(network), len(examples), loss)
        reply = self._last[1]
        if not defenses.on("update").parts:
            return reply
        before = {name: global_weights[name].to(self._hardware.device) for name in reply.weights}
        update = {name: tensor - before[name] for name, tensor in reply.weights.items()}
        update = defenses.alter_update(update, generator("update"))
        return Reply({n: before[n] + update[n] for n in before}, reply.examples, reply.loss)
