"""The attacks by name."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from attacks.activations import Channels, DeepSigns, Gram, Signs, Vectors
from attacks.classifier import Classifier, Foreign
from attacks.ridge import BalancedRidge
from attacks.summary import Centroid, CentroidDelta
from fedasr.attack import Attack
from fedasr.digests import digest
from fedasr.errors import InputError, Problems, first_line, listing
from fedasr.plugins import load_plugin

# Raise it whenever a built-in featurizer's output changes: stored features are filed under it.
FEATURE_VERSION = 1

BUILT_IN: dict[str, type[Attack]] = {
    "centroid": Centroid,
    "centroid-delta": CentroidDelta,
    "channels": Channels,
    "gram": Gram,
    "vectors": Vectors,
    "signs": Signs,
    "deep-signs": DeepSigns,
}
COMBINED = {"auto": ("channels", "vectors", "signs", "deep-signs")}


@dataclass(frozen=True)
class Arsenal:
    """The attacks of one audit. They share one pass over each update."""

    featurizers: Mapping[str, Attack]
    """By an id that changes when their features do."""
    members: Mapping[str, tuple[str, ...]]
    """For each attack's name, the ids of the featurizers that it draws on."""

    def classifier(self, featurizer: str) -> Classifier:
        chosen = self.featurizers[featurizer].classifier()
        if chosen is None:
            return BalancedRidge()
        return chosen if isinstance(chosen, Classifier) else Foreign(chosen)


def choose_attacks(names: Sequence[str]) -> Arsenal:
    """Every built-in attack, where no name is given."""
    problems = Problems()
    featurizers: dict[str, Attack] = {}
    members = {}
    for given in names or [*BUILT_IN, *COMBINED]:
        name = given if ":" in given else given.lower()
        with problems.gather():
            parts = dict(_featurizer(part) for part in COMBINED.get(name, (name,)))
            featurizers |= parts
            members[name] = tuple(parts)
    problems.raise_any()
    return Arsenal(featurizers, members)


def _featurizer(name: str) -> tuple[str, Attack]:
    if name in BUILT_IN:
        return f"{name}.{FEATURE_VERSION}", BUILT_IN[name]()
    if ":" not in name:
        raise InputError(
            f"Unknown attack {name!r}. Choose from: {listing([*BUILT_IN, *COMBINED])}, "
            "or MODULE:CLASS for your own."
        )
    factory = load_plugin(name)
    try:
        attack, source = factory(), Path(inspect.getfile(factory)).read_bytes()
    except Exception as error:
        raise InputError(
            f"Attack {name!r} must be a class in a file, and take no arguments: {first_line(error)}"
        ) from error
    if not isinstance(attack, Attack):
        raise InputError(f"Attack {name!r} needs the methods featurize(tensor) and classifier().")
    # An edit to the user's module must not be answered with the old features.
    return f"custom.{digest(name, source.hex())[:16]}", attack
