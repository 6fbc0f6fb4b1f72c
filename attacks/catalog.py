"""The attacks by name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from attacks.activations import Channels, DeepSigns, Gram, Signs, Vectors
from attacks.classifier import Classifier, Foreign
from attacks.ridge import BalancedRidge
from attacks.summary import Centroid, CentroidDelta
from fedasr.attack import Attack
from fedasr.digests import digest
from fedasr.errors import InputError, Problems, first_line, listing
from fedasr.plugins import load_plugin, source_digest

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


def stored_attacks(stored: Mapping[str, tuple[str, ...]], wanted: Sequence[str]) -> Arsenal:
    """Attacks for features in a file. Code that only the file names is never imported."""
    names = [name for name in wanted if name in stored or name.lower() in stored]
    if not (names := names or [name for name in stored if name in BUILT_IN or name in COMBINED]):
        raise InputError(f"Name one of its attacks with --attack: {listing(stored)}.")
    arsenal = choose_attacks(names)
    if changed := [name for name, ids in arsenal.members.items() if ids != stored[name]]:
        raise InputError(
            f"The code of {listing(changed)} has changed since its features were made."
        )
    return arsenal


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
        attack, source = factory(), source_digest(factory)
    except Exception as error:
        raise InputError(
            f"Attack {name!r} must be a class in a file, and take no arguments: {first_line(error)}"
        ) from error
    if not isinstance(attack, Attack):
        raise InputError(f"Attack {name!r} needs the methods featurize(tensor) and classifier().")
    return f"custom.{digest(name, source)[:16]}", attack
