"""The contracts of an attack, a defense and a server."""

import tempfile
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from attacks.catalog import AttackSuite, choose_attacks
from attacks.classifier import ShadowRows
from attacks.featurizer import Attack, TensorUpdate, extract_features
from attacks.servers.catalog import NamedServer, choose_server
from attacks.servers.server import Broadcast, Server
from experiments.contracts.model import CPU, AnyModel, Contract, StandIn, opened, require
from fedasr.defenses.defense import Defense, Update
from fedasr.defenses.specs import Defenses, parse_defenses
from fedasr.errors import listing
from fedasr.hardware.machine import Hardware, detect_hardware
from fedasr.models.weights import Weights, all_finite, hash_weights, on_device, trainable_weights
from fedasr.options.base import spec_of
from fedasr.plugins import choices
from fedasr.storage.store import Features
from fedasr.training.global_model import GlobalModel
from fedasr.training.local_training import LocalTraining
from fedasr.training.loop import seeded

_SHADOWS, _TARGETS = 16, 16
_LEAST_RIGHT = 14
"""Of the targets. Guessing gets as many once in 500 times."""


def check_attack(attack: str | Attack | type[Attack], *, model: AnyModel = StandIn) -> None:
    """Test an attack against what audits rely on. An attack that is blind reports no leak.

    Args:
        attack: An object, a class, or a name as `--attack` takes it.
        model: Whose tensors it reads. The default is a tiny one: give yours if the attack looks
            for tensors by name.

    Raises:
        AssertionError: With each clause that it breaks.
        InputError: If it is no attack at all.
    """
    suite, recognizer = choose_attacks(choices(attack)), opened(model)
    before = GlobalModel.build(recognizer, Defenses(), 0).weights
    _AttackContract(recognizer, suite, before).enforce(listing(suite.members))


@dataclass(frozen=True)
class _AttackContract(Contract):
    suite: AttackSuite
    before: Weights

    def _after(self, seed: int, lean: float = 0.0) -> Weights:
        """A random step, and `lean` times one that is the same for all."""
        own, common = (torch.Generator().manual_seed(n) for n in (seed + 1, 0))

        def change(shape: torch.Size) -> torch.Tensor:
            return torch.randn(shape, generator=own) + lean * torch.randn(shape, generator=common)

        return {name: tensor + 0.01 * change(tensor.shape) for name, tensor in self.before.items()}

    def _features(self, after: Weights) -> dict[str, Features]:
        update = extract_features(self.suite.featurizers, self.model.layout, self.before, after)
        return dict(update.features)

    def it_leaves_the_update_alone(self) -> None:
        after = self._after(0)
        for name, before in self.before.items():
            is_front_end = name in self.model.layout.front_end
            for featurizer in self.suite.featurizers.values():
                old, new = before.clone(), after[name].clone()
                tensor = TensorUpdate(name, old, new, is_front_end, self.model.layout)
                featurizer.featurize(tensor)
                pairs = [(old, before), (new, after[name]), (tensor.delta, after[name] - before)]
                require(all(torch.equal(*pair) for pair in pairs), f"it changed {name} in place")

    def its_features_repeat(self) -> None:
        first, _, again = (self._features(self._after(seed)) for seed in (0, 1, 0))
        for id_, features in first.items():
            require(features.values.any(), "it has no features, or they are all zero")
            require(np.array_equal(features.values, again[id_].values), "one update gave two sets")

    def every_update_has_equally_many_features(self) -> None:
        """A client may send no change at all, or leave a tensor out."""
        first, *others = map(self._features, (self._after(0), self._after(1), {}))
        for id_, features in first.items():
            for other in others:
                odd = dict(features.widths.items() ^ other[id_].widths.items())
                require(not odd, f"their number varies for {next(iter(odd), '')}")

    def it_reads_tensors_on_a_gpu(self) -> None:
        if detect_hardware("fp32").device == "cuda":
            there = replace(self, before=on_device(self.before, "cuda"))
            there._features(on_device(self._after(0), "cuda"))

    def it_finds_a_planted_difference(self) -> None:
        labels, suite = np.arange(_SHADOWS + _TARGETS) % 2, self.suite
        shadows, targets = np.split(np.arange(len(labels)), [_SHADOWS])
        with tempfile.TemporaryDirectory() as folder:
            paths = defaultdict(list)
            for sample, label in enumerate(labels):
                for id_, features in self._features(self._after(sample, 5.0 * label)).items():
                    features.save(path := Path(folder, f"{sample}-{id_}"))
                    paths[id_].append(path)
            for id_, featurizer in suite.featurizers.items():
                loaded = featurizer.load(paths[id_])
                taught = replace(ShadowRows.of(loaded.rows(shadows), shadows), like_targets=True)
                scorer = featurizer.classifier().prepare(taught, loaded.rows(targets))
                (scores,) = scorer(np.eye(2)[labels[shadows]][None])
                right = int((scores.argmax(-1) == labels[targets]).sum())
                require(right >= _LEAST_RIGHT, f"it got {right} of {_TARGETS} targets right")


def check_defense(defense: str | Defense | type[Defense], *, model: AnyModel = StandIn) -> None:
    """Test a defense against what audits rely on. Whether it protects, only an audit can tell.

    Args:
        defense: An object, a class, or a spec as `--defense` takes it.
        model: That it defends. The default is a tiny one: give yours if the defense looks for
            tensors or modules by name.

    Raises:
        AssertionError: With each clause that it breaks.
        InputError: If it is no defense at all, or none for this model.
    """
    recognizer = opened(model)
    defenses = parse_defenses(defense, layout=recognizer.layout)
    # That it does not fit this model is said once, and not by every clause.
    GlobalModel.build(recognizer, defenses, 0)
    _DefenseContract(recognizer, defenses).enforce(spec_of(defense))


@dataclass(frozen=True)
class _DefenseContract(Contract):
    defenses: Defenses

    def _update(self, scale: float = 1.0) -> Update:
        start, generator = self._start(), torch.Generator().manual_seed(0)
        shapes = {name: t.shape for name, t in start.weights.items() if name in start.trained}
        return {n: scale * torch.randn(shape, generator=generator) for n, shape in shapes.items()}

    def _start(self) -> GlobalModel:
        return GlobalModel.build(self.model, self.defenses, 0)

    def _defended(self, update: Update) -> Update:
        return self.defenses.alter_update(update, np.random.default_rng(0))

    def _heard(self, samples: np.ndarray) -> np.ndarray:
        return self.defenses.alter_audio(samples, self.model.sample_rate, np.random.default_rng(0))

    def _sent(self, hardware: Hardware = CPU) -> Update:
        network = self._start().network(self.model, self.defenses, 0).to(hardware.device)
        before = {name: tensor.clone() for name, tensor in trainable_weights(network).items()}
        self._step(network, self._heard(self._tone()), hardware, mode="eval")
        return self._defended({n: t - before[n] for n, t in trainable_weights(network).items()})

    def it_leaves_its_arguments_alone(self) -> None:
        """One training serves several defenses."""
        update, samples = self._update(), self._tone()
        expected = hash_weights(update)
        self._defended(update)
        self._heard(samples)
        require(hash_weights(update) == expected, "it changed the update in place")
        require(np.array_equal(samples, self._tone()), "it changed the samples in place")

    def it_returns_mono_float32_audio(self) -> None:
        samples = self._heard(self._tone())
        form = f"it returned {samples.dtype} of shape {samples.shape}"
        require(samples.dtype == np.float32 and samples.ndim == 1 and samples.size, form)
        require(np.isfinite(samples).all(), "the samples are not finite")

    def any_finite_update_stays_finite_and_float32(self) -> None:
        for scale in (0, 1e-42, 1, 1e6):
            sent = self._defended(self._update(scale)).values()
            require(all_finite(sent), f"one with values near {scale:g} is not finite afterwards")
            require({tensor.dtype for tensor in sent} == {torch.float32}, "it changed the type")

    def all_its_randomness_comes_from_rng(self) -> None:
        """Otherwise a seed would not repeat an audit, nor a server and its clients agree."""
        outcomes = []
        for seed in (0, 1):
            with seeded(seed, CPU):
                heard, start = self._heard(self._tone()).tobytes(), self._start().hash
                outcomes.append((heard, start, hash_weights(self._defended(self._update()))))
        for altered, first, again in zip(("audio", "model", "update"), *outcomes, strict=True):
            require(first == again, f"alter_{altered} gave two results for one input")

    def a_client_trains_under_it_and_sends_something_else(self) -> None:
        sent, plain = self._sent(), replace(self, defenses=Defenses())._sent()
        # A threshold may lie above anything that one step does.
        large = self._update()
        acts = hash_weights(self._defended(large)) != hash_weights(large)
        require(all_finite(sent.values()), "the update is not finite")
        require(acts or hash_weights(sent) != hash_weights(plain), "it changes nothing")

    def it_works_on_a_gpu(self) -> None:
        if (gpu := detect_hardware("fp32")).device == "cuda":
            require(all(t.is_cuda for t in self._sent(gpu).values()), "the update left the GPU")


def check_server(server: str | Server | type[Server], *, model: AnyModel = StandIn) -> None:
    """Run the contract suite that every server has to pass.

    Args:
        server: An object, a class, or a name as `--server` takes it.
        model: That it serves. The default is a tiny one: give yours if the server looks for
            tensors by name.

    Raises:
        AssertionError: With each clause that it breaks.
        InputError: If it is no server at all.
    """
    named, recognizer = choose_server(choices(server)[0]), opened(model)
    start = GlobalModel.build(recognizer, Defenses(), 0)
    broadcast = Broadcast(start, recognizer, LocalTraining(), 1)
    _ServerContract(recognizer, named, broadcast).enforce(named.name)


@dataclass(frozen=True)
class _ServerContract(Contract):
    server: NamedServer
    broadcast: Broadcast

    def _sent(self) -> list[GlobalModel]:
        return list(filter(None, self.server.sends(self.broadcast)))

    def _update(self, sent: GlobalModel) -> Weights:
        network = sent.network(self.model, Defenses(), 0)
        self._step(network, self._tone())
        return {name: t - sent.weights[name] for name, t in trainable_weights(network).items()}

    def it_leaves_the_broadcast_alone(self) -> None:
        start, server = self.broadcast.start, self.server.server
        own = replace(start, weights={name: t.clone() for name, t in start.weights.items()})
        for send in (server.to_target, server.to_others):
            send(replace(self.broadcast, start=own))
        require(hash_weights(own.weights) == start.hash, "it changed a tensor in place")

    def it_sends_the_same_model_each_time(self) -> None:
        first, again = ([sent.hash for sent in self._sent()] for _ in range(2))
        require(first == again, "two calls gave other weights")

    def devices_can_train_on_what_it_sends(self) -> None:
        for sent in self._sent():
            require(all_finite(self._update(sent).values()), "an update was not finite")

    def it_rebuilds_finite_mono_sound_or_none(self) -> None:
        sound = self.server.server.rebuild(self._update(self._sent()[0]))
        is_sound = isinstance(sound, np.ndarray) and sound.ndim == 1 and np.isfinite(sound).all()
        require(sound is None or is_sound, "it gave something else")
