"""The contract of an attack."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from attacks.attack import Attack, TensorUpdate
from attacks.catalog import AttackSuite, choose_attacks
from attacks.classifier import Shadows
from attacks.extraction import extract_features
from experiments.contracts.clauses import AnyModel, StandIn, enforce, opened, require
from fedasr.errors import listing
from fedasr.hardware.machine import detect_hardware
from fedasr.models.layout import Layout
from fedasr.models.weights import Weights, on_device, weights_of
from fedasr.plugins.objects import choices
from fedasr.storage.features import Features

_SHADOWS, _TARGETS = 16, 16
_LEAST_RIGHT = 14
"""Of the targets. Guessing gets as many once in 500 times."""


@dataclass(frozen=True)
class _Subject:
    suite: AttackSuite
    layout: Layout
    before: Weights

    def after(self, seed: int, lean: float = 0.0) -> Weights:
        """A random step, and `lean` times one that is the same for all."""
        own, common = (torch.Generator().manual_seed(n) for n in (seed + 1, 0))

        def step(shape: torch.Size) -> torch.Tensor:
            return torch.randn(shape, generator=own) + lean * torch.randn(shape, generator=common)

        return {name: tensor + 0.01 * step(tensor.shape) for name, tensor in self.before.items()}

    def features(self, after: Weights) -> dict[str, Features]:
        update = extract_features(self.suite.featurizers, self.layout, self.before, after)
        return dict(update.features)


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
    suite = choose_attacks(choices(attack))
    recognizer = opened(model)
    clauses = (
        _it_leaves_the_update_alone,
        _its_features_repeat,
        _every_update_has_equally_many_features,
        _it_reads_tensors_on_a_gpu,
        _it_finds_a_planted_difference,
    )
    enforce(
        listing(suite.members),
        _Subject(suite, recognizer.layout, weights_of(recognizer.load(0))),
        clauses,
    )


def _it_leaves_the_update_alone(subject: _Subject) -> None:
    after = subject.after(0)
    for name, before in subject.before.items():
        is_front_end = name in subject.layout.front_end
        for featurizer in subject.suite.featurizers.values():
            old, new = before.clone(), after[name].clone()
            tensor = TensorUpdate(name, old, new, is_front_end, subject.layout)
            featurizer.featurize(tensor)
            pairs = [(old, before), (new, after[name]), (tensor.delta, after[name] - before)]
            require(all(torch.equal(*pair) for pair in pairs), f"it changed {name} in place")


def _its_features_repeat(subject: _Subject) -> None:
    first, _, again = (subject.features(subject.after(seed)) for seed in (0, 1, 0))
    for id_, features in first.items():
        require(features.values.any(), "it has no features, or they are all zero")
        require(np.array_equal(features.values, again[id_].values), "one update gave two sets")


def _every_update_has_equally_many_features(subject: _Subject) -> None:
    """A client may send no change at all, or leave a tensor out."""
    first, *others = map(subject.features, (subject.after(0), subject.after(1), {}))
    for id_, features in first.items():
        for other in others:
            odd = dict(features.widths.items() ^ other[id_].widths.items())
            require(not odd, f"their number varies for {next(iter(odd), '')}")


def _it_reads_tensors_on_a_gpu(subject: _Subject) -> None:
    if detect_hardware("fp32").device == "cuda":
        there = replace(subject, before=on_device(subject.before, "cuda"))
        there.features(on_device(subject.after(0), "cuda"))


def _it_finds_a_planted_difference(subject: _Subject) -> None:
    labels, suite = np.arange(_SHADOWS + _TARGETS) % 2, subject.suite
    shadows, targets = np.split(np.arange(len(labels)), [_SHADOWS])
    with tempfile.TemporaryDirectory() as folder:
        paths = {
            id_: [Path(folder, f"{n}-{id_}") for n in range(len(labels))]
            for id_ in suite.featurizers
        }
        for sample, label in enumerate(labels):
            for id_, features in subject.features(subject.after(sample, 5.0 * label)).items():
                features.save(paths[id_][sample])
        for id_, featurizer in suite.featurizers.items():
            loaded = featurizer.load(paths[id_])
            taught = replace(Shadows.of(loaded.rows(shadows), shadows), like_targets=True)
            scorer = featurizer.classifier().prepare(taught, loaded.rows(targets))
            (scores,) = scorer(np.eye(2)[labels[shadows]][None])
            right = int((scores.argmax(-1) == labels[targets]).sum())
            require(right >= _LEAST_RIGHT, f"it got {right} of {_TARGETS} targets right")
