"""The contract of an attack."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from attacks.attack import Attack, TensorUpdate
from attacks.catalog import AttackSuite, choose_attacks
from attacks.classifier import Shadows
from attacks.featurizer import extract_features
from experiments.contracts.clauses import AnyModel, StandIn, enforce, opened, require
from fedasr.errors import listing
from fedasr.hardware.machine import detect_hardware
from fedasr.models.layout import Layout
from fedasr.models.weights import Weights, on_device, weights_of
from fedasr.plugins.loading import choices
from fedasr.storage.features import Features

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
    contract = _Contract(suite, recognizer.layout, weights_of(recognizer.load(0)))
    enforce(contract, listing(suite.members))


@dataclass(frozen=True)
class _Contract:
    suite: AttackSuite
    layout: Layout
    before: Weights

    def _after(self, seed: int, lean: float = 0.0) -> Weights:
        """A random step, and `lean` times one that is the same for all."""
        own, common = (torch.Generator().manual_seed(n) for n in (seed + 1, 0))

        def step(shape: torch.Size) -> torch.Tensor:
            return torch.randn(shape, generator=own) + lean * torch.randn(shape, generator=common)

        return {name: tensor + 0.01 * step(tensor.shape) for name, tensor in self.before.items()}

    def _features(self, after: Weights) -> dict[str, Features]:
        update = extract_features(self.suite.featurizers, self.layout, self.before, after)
        return dict(update.features)

    def it_leaves_the_update_alone(self) -> None:
        after = self._after(0)
        for name, before in self.before.items():
            is_front_end = name in self.layout.front_end
            for featurizer in self.suite.featurizers.values():
                old, new = before.clone(), after[name].clone()
                tensor = TensorUpdate(name, old, new, is_front_end, self.layout)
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
            paths = {
                id_: [Path(folder, f"{n}-{id_}") for n in range(len(labels))]
                for id_ in suite.featurizers
            }
            for sample, label in enumerate(labels):
                for id_, features in self._features(self._after(sample, 5.0 * label)).items():
                    features.save(paths[id_][sample])
            for id_, featurizer in suite.featurizers.items():
                loaded = featurizer.load(paths[id_])
                taught = replace(Shadows.of(loaded.rows(shadows), shadows), like_targets=True)
                scorer = featurizer.classifier().prepare(taught, loaded.rows(targets))
                (scores,) = scorer(np.eye(2)[labels[shadows]][None])
                right = int((scores.argmax(-1) == labels[targets]).sum())
                require(right >= _LEAST_RIGHT, f"it got {right} of {_TARGETS} targets right")
