"""A client that stands for many simulated speakers, with the guard that each may have."""

from collections.abc import Iterable, Iterator
from functools import cache, lru_cache, partial
from itertools import cycle
from typing import Any

from numpy.random import Generator, default_rng

from fedasr.corpora.audio import Audio, read_audio
from fedasr.corpora.reading import read_corpus
from fedasr.corpora.utterances import Utterance, Utterances
from fedasr.defenses.defense import Guarding
from fedasr.defenses.guard import Guard
from fedasr.defenses.specs import Defenses
from fedasr.errors import GuardRefusal, InputError, UnusableUtterance
from fedasr.hardware.machine import detect_hardware, map_tensors, prepare_process, trim_freed_memory
from fedasr.models.families import open_model
from fedasr.models.model import Model
from fedasr.models.weights import Weights, load_weights, trainable_weights, weights_of
from fedasr.options.base import ClientSetup
from fedasr.storage.digests import derive_seed, digest
from fedasr.training.global_model import Resident
from fedasr.training.loop import train
from fedasr.training.task import Reply, Task

_CLIPS = 4
_TRIM_EVERY = 16


def public_clips(settings: Guarding | None) -> list[tuple[Audio, str]]:
    """What a guard tests the model on. Raises `InputError` if that cannot be read."""
    if not settings or settings.corpus == "none":
        return []
    public = read_corpus(settings.corpus).utterances
    spread = range(0, len(public), len(public) // _CLIPS or 1)[:_CLIPS]
    try:
        return [(read_audio(public[i]), public[i].text) for i in spread]
    except UnusableUtterance as error:
        raise InputError(f"The guard cannot use a clip of {settings.corpus}: {error}.") from error


class SimulatedGuard:
    """A guard's answer does not depend on the speaker, so this checks each W_g only once."""

    def __init__(self, settings: Guarding, model: Model, defenses: Defenses, seed: int) -> None:
        network = model.load(seed)
        defenses.alter_model(network, seed)
        speech = [(clip.at_rate(model.sample_rate), text) for clip, text in public_clips(settings)]
        shipped, trained = weights_of(network), trainable_weights(network)
        tested = model if speech else None
        self._guard = Guard(shipped, trained, tested, speech, network=network, drift=settings.drift)
        self._answers: list[tuple[Weights, str | None]] = []

    def check(self, weights: Weights) -> None:
        known = (a for a in self._answers if all(a[0].get(n) is t for n, t in weights.items()))
        if not (answer := next(known, None)):
            answer = dict(weights), self._guard.refusal(weights)
            # Two are kept, as a server that isolates sends two in turn.
            self._answers = [*self._answers[-1:], answer]
        if answer[1]:
            raise GuardRefusal(answer[1])


class SimulatedClient:
    """A simulated client plays the device of any speaker: it trains, and defends the update.

    Nothing carries over from one speaker to the next: each starts from the weights sent.
    """

    def __init__(self, setup: ClientSetup, utterances: Iterable[Utterance]) -> None:
        prepare_process(setup.threads)
        self._seed = setup.seed
        self._hardware = detect_hardware(setup.precision, setup.device)
        self.model = cache(partial(open_model, language=setup.language))
        self._guard = lru_cache(maxsize=1)(SimulatedGuard)
        self._utterances = Utterances.of(utterances)
        self._served = 0
        self._loaded: tuple[tuple[Model, Defenses], Any] | None = None
        self._resident = Resident(self._hardware.device)

    def run(self, task: Task, global_weights: Weights) -> Iterator[Reply]:
        """Train once, and defend that update in each way asked for.

        A reply's weights are valid until the next task.
        """
        self._served += 1
        if self._served % _TRIM_EVERY == 0:
            trim_freed_memory()
        model, shared = self.model(task.model), next(iter(task.defenses.values()))
        for settings in filter(None, (defenses.guard for defenses in task.defenses.values())):
            self._guard(settings, model, shared.on("model"), self._seed).check(global_weights)
        found = [u for u in map(self._utterances.find, task.utterances) if u]
        if len(found) < len(task.utterances):
            raise UnusableUtterance("the client's corpus does not have it")
        speech = [(read_audio(u), u.text) for u in found]
        content = [(audio.recording.digest, text) for audio, text in speech]

        def generator(step: str) -> Generator:
            facts = step, self._seed, task.round, content, *filter(None, [task.draw])
            return default_rng(int(digest(*facts), 16))

        rng, rate = generator("audio"), model.sample_rate
        examples = [
            model.example(shared.alter_audio(audio.at_rate(rate), rate, rng), text)
            for audio, text in speech
        ]
        network = self.network(model, shared, global_weights)
        seed = derive_seed(self._seed, task.round, content)
        loss = train(model, network, cycle(examples), task.local_training, self._hardware, seed)
        trained = trainable_weights(network)
        for key, defenses in task.defenses.items():
            sent = defended(defenses, self._resident(global_weights), trained, generator("update"))
            yield Reply(key, sent, len(examples), loss)

    def network(self, model: Model, defenses: Defenses, weights: Weights) -> Any:
        if self._loaded is None or self._loaded[0] != (model, defenses.on("model")):
            self._loaded = None
            network = model.load(self._seed)
            defenses.alter_model(network, self._seed)
            self._loaded = (model, defenses.on("model")), network.to(self._hardware.device)
            self._buffers = {name: buffer.clone() for name, buffer in network.named_buffers()}
        network = self._loaded[1]
        load_weights(network, self._resident(weights))
        for name, buffer in network.named_buffers():
            buffer.copy_(self._buffers[name])
        return network


def defended(defenses: Defenses, before: Weights, after: Weights, rng: Generator) -> Weights:
    """Returns W_s as it is sent. Both sets of weights are on one device."""
    if not defenses.on("update").stages:
        return after
    update = defenses.alter_update(map_tensors(lambda name, t: t - before[name], after), rng)
    # One at a time, so that a third model is never held.
    update = {name: update[name] for name in after}
    return map_tensors(lambda name, _: before[name] + update.pop(name), after)
