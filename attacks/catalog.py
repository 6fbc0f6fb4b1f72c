"""The attacks by name."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from attacks.activations import Channels, Cross, DeepSigns, Gram, Signs, Vectors
from attacks.attack import Attack
from attacks.centroid import Centroid, CentroidDelta
from attacks.classifier import Classifier, SklearnClassifier
from attacks.linear import BLOCK_BYTES, Linear, embed
from attacks.ridge import BalancedRidge
from attacks.transcript import LabelSet, Reading
from fedasr.errors import InputError, Problems, first_line, listing
from fedasr.plugins.loading import load_plugin
from fedasr.storage.digests import digest
from fedasr.storage.features import Features, load_features, stream_features

# Stored features are filed under these ids. When a featurizer's output changes, it gets a new id
# and the old line stays: captures and attack files name it.
FEATURIZERS: dict[str, type[Attack]] = {
    "centroid.1": Centroid,
    "centroid-delta.1": CentroidDelta,
    "channels.1": Channels,
    "gram.1": Gram,
    "vectors.1": Vectors,
    "signs.1": Signs,
    "deep-signs.1": DeepSigns,
    "cross.1": Cross,
    "linear.1": Linear,
    "reading.1": Reading,
    "label-set.1": LabelSet,
}
TEXT_ATTACKS = {"reading": ("reading.1",), "label-set": ("label-set.1",)}
ATTACKS: dict[str, tuple[str, ...]] = {
    # Later lines win, so an attack's name stands for its newest featurizer.
    **{n: (id_,) for id_ in FEATURIZERS if (n := id_.partition(".")[0]) not in TEXT_ATTACKS},
    "auto": ("channels.1", "vectors.1", "signs.1", "deep-signs.1"),
}
"""Those on an attribute."""
LINEAR = "linear"
SPEAKER_ATTACKS = {
    "voice": ("signs.1", "deep-signs.1"),
    **{name: ATTACKS[name] for name in ("cross", LINEAR)},
}
_BUILT_IN = ATTACKS | SPEAKER_ATTACKS | TEXT_ATTACKS

_BYTES_AT_ONCE = 2**27


@dataclass(frozen=True)
class AttackSuite:
    """The attacks of one audit. They share one pass over each update."""

    featurizers: Mapping[str, Attack]
    """By an id that changes when their features do."""
    members: Mapping[str, tuple[str, ...]]
    """For each attack's name, the ids of the featurizers that it draws on."""

    def classifier(self, featurizer: str) -> Classifier:
        chosen = self.featurizers[featurizer].classifier()
        if chosen is None:
            return BalancedRidge()
        return chosen if isinstance(chosen, Classifier) else SklearnClassifier(chosen)

    def load(self, paths: Sequence[Path], featurizer: str) -> Features:
        """A row for each file, as the classifier takes it. Whole updates are streamed."""
        if not isinstance(self.featurizers[featurizer], Linear):
            return load_features(paths)
        blocks = max(_BYTES_AT_ONCE // len(paths) // BLOCK_BYTES, 1)
        return embed(stream_features(paths, blocks * BLOCK_BYTES), len(paths))


def choose_attacks(names: Sequence[str]) -> AttackSuite:
    """Every built-in attack on an attribute, where no name is given."""
    problems = Problems()
    featurizers: dict[str, Attack] = {}
    members = {}
    for name in spelled(names) or ATTACKS:
        with problems.gather():
            parts = _built_in(_BUILT_IN[name]) if name in _BUILT_IN else _plugin(name)
            featurizers |= parts
            members[name] = tuple(parts)
    problems.raise_any()
    return AttackSuite(featurizers, members)


def stored_attacks(stored: Mapping[str, tuple[str, ...]], wanted: Sequence[str]) -> AttackSuite:
    """Attacks for features in a file. Code that only the file names is never imported."""
    names = spelled(wanted)
    if absent := [name for name in names if name not in stored]:
        raise InputError(
            f"There are no features for the attack {absent[0]!r}. Choose from: {listing(stored)}."
        )
    if not (names := names or [n for n in stored if n in _BUILT_IN and n not in TEXT_ATTACKS]):
        raise InputError(f"Name one of its attacks with --attack: {listing(stored)}.")
    featurizers: dict[str, Attack] = {}
    for name in names:
        parts = _built_in(stored[name]) if name in _BUILT_IN else _plugin(name, stored[name])
        if tuple(parts) != stored[name]:
            raise InputError(f"The code of {name} has changed since its features were made.")
        featurizers |= parts
    return AttackSuite(featurizers, {name: stored[name] for name in names})


def are_built_in(featurizers: Iterable[str]) -> bool:
    return all(id_ in FEATURIZERS for id_ in featurizers)


def spelled(names: Sequence[str]) -> list[str]:
    """In any case, and with `text` for all attacks on the text."""
    lowered = (name if ":" in name else name.lower() for name in names)
    return [each for name in lowered for each in (TEXT_ATTACKS if name == "text" else [name])]


def _built_in(ids: Sequence[str]) -> dict[str, Attack]:
    return {id_: FEATURIZERS[id_]() for id_ in ids if id_ in FEATURIZERS}


def _plugin(name: str, stored: Sequence[str] = ()) -> dict[str, Attack]:
    if ":" not in name:
        raise InputError(
            f"Unknown attack {name!r}. Choose from: {listing(_BUILT_IN)}, "
            "or MODULE:CLASS for your own."
        )
    plugin = load_plugin(name)
    try:
        is_made = isinstance(plugin.value, Attack) and not isinstance(plugin.value, type)
        attack = plugin.value if is_made or not callable(plugin.value) else plugin.value()
    except Exception as error:
        raise InputError(
            f"Attack {name!r} must be a class that takes no arguments: {first_line(error)}"
        ) from error
    if not isinstance(attack, Attack):
        raise InputError(f"Attack {name!r} needs the methods featurize(tensor) and classifier().")
    id_, of_version_1 = (f"custom.{digest(name, s)[:16]}" for s in (plugin.source, plugin.file))
    return {of_version_1 if of_version_1 in stored else id_: attack}
