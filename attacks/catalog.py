"""The attacks by name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from attacks.activations import Channels, Cross, DeepSigns, Gram, Signs, Vectors
from attacks.centroid import Centroid, CentroidDelta
from attacks.classifier import SklearnClassifier
from attacks.featurizer import Attack, Featurizer, UsersAttack
from attacks.linear import Linear
from attacks.servers.server import Server
from attacks.transcript import LabelSet, Reading, Sound
from fedasr.capture import Loader
from fedasr.errors import InputError, Problems, failing_as, listing
from fedasr.plugins import Choice, load_plugin
from fedasr.storage.digests import digest
from fedasr.storage.store import Features

# Stored features are filed under these ids. When a featurizer's output changes, it gets a new id
# and the old line stays: captures and attack files name it.
FEATURIZERS: dict[str, type[Featurizer]] = {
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
    "sound.1": Sound,
}
TEXT_ATTACKS = {"reading": ("reading.1",), "label-set": ("label-set.1",)}
AUDIO_ATTACKS = {"sound": ("sound.1",)}
_READ_OFF = TEXT_ATTACKS | AUDIO_ATTACKS
ATTACKS: dict[str, tuple[str, ...]] = {
    # Later lines win, so an attack's name stands for its newest featurizer.
    **{n: (id_,) for id_ in FEATURIZERS if (n := id_.partition(".")[0]) not in _READ_OFF},
    "auto": ("channels.1", "vectors.1", "signs.1", "deep-signs.1"),
}
LINEAR = "linear"
SPEAKER_ATTACKS = {
    "voice": ("signs.1", "deep-signs.1"),
    **{name: ATTACKS[name] for name in ("cross", LINEAR)},
}
FAMILIES: dict[str, Mapping[str, tuple[str, ...]]] = {
    "attribute": ATTACKS,
    "speaker": SPEAKER_ATTACKS,
    "text": TEXT_ATTACKS,
    "audio": AUDIO_ATTACKS,
}
_BUILT_IN: dict[Choice, tuple[str, ...]] = {
    name: ids for family in FAMILIES.values() for name, ids in family.items()
}
_LEARNED = ("attribute", "speaker")
"""These families take any features, and so each other's attacks and a user's own."""


@dataclass(frozen=True)
class AttackSuite:
    featurizers: Mapping[str, Featurizer]
    members: Mapping[str, tuple[str, ...]]
    """For each attack's name, the ids of the featurizers that it draws on."""

    @property
    def refitted(self) -> list[str]:
        """Returns the attacks whose classifier has to be fitted anew for each permutation."""
        classifiers = {id_: each.classifier() for id_, each in self.featurizers.items()}
        slow = {id_ for id_, each in classifiers.items() if isinstance(each, SklearnClassifier)}
        return [name for name, ids in self.members.items() if slow & set(ids)]

    def of_server(self, server: Server) -> "AttackSuite":
        return AttackSuite(
            {id_: f.of_server(server) for id_, f in self.featurizers.items()}, self.members
        )

    def loader(self, path_of: Callable[[str, str], Path], fill: bool = False) -> Loader:
        def load(keys: Sequence[str], id_: str) -> Features:
            return self.featurizers[id_].load([path_of(key, id_) for key in keys], fill)

        return load


def serves(attack: Choice, family: str) -> bool:
    owners = [each for each, attacks in FAMILIES.items() if attack in attacks] or _LEARNED
    return family in owners or (family in _LEARNED and owners[0] in _LEARNED)


def check_attacks(attacks: Sequence[Choice], family: str, question: str) -> None:
    if odd := [name for name in spelled(attacks) if not serves(name, family)]:
        raise InputError(f"The {question} cannot be attacked by {listing(odd)}.")


def choose_attacks(names: Sequence[Choice], family: str = "attribute") -> AttackSuite:
    problems = Problems()
    featurizers: dict[str, Featurizer] = {}
    members = {}
    for name in spelled(names) or FAMILIES[family]:
        with problems.gather():
            parts = _built_in(_BUILT_IN[name]) if name in _BUILT_IN else _plugin(name)
            featurizers |= parts
            members[str(name)] = tuple(parts)
    problems.raise_any()
    return AttackSuite(featurizers, members)


def stored_attacks(
    stored: Mapping[str, tuple[str, ...]], wanted: Sequence[Choice], family: str = "attribute"
) -> AttackSuite:
    """Attacks for features in a file. Code that only the file names is never imported."""
    kept, usual = {id_ for ids in stored.values() for id_ in ids}, FAMILIES[family]
    # Such as `voice`, which reads features that are kept for other attacks.
    implied = {name: ids for name, ids in usual.items() if name not in ATTACKS and kept >= {*ids}}
    stored = {**implied, **stored}
    names = spelled(wanted) or [name for name in usual if name in stored]
    if absent := [name for name in map(str, names) if name not in stored]:
        raise InputError(
            f"There are no features for the attack {absent[0]!r}. Choose from: {listing(stored)}. "
            "Any attack runs on the capture of an audit with --keep updates."
        )
    if not names and family == "text":
        raise InputError('This capture holds no text. Give PassiveAdversary attack="auto,text".')
    if not names and family == "audio":
        raise InputError(
            "A passive server cannot rebuild the audio. `fedasr audit` simulates one that can."
        )
    if not names:
        raise InputError(f"Name one of its attacks with --attack: {listing(stored)}.")
    featurizers: dict[str, Featurizer] = {}
    for name in names:
        ids = stored[str(name)]
        parts = _built_in(ids) if name in _BUILT_IN else _plugin(name, ids)
        if tuple(parts) != ids:
            raise InputError(f"The code of {name} has changed since its features were made.")
        featurizers |= parts
    return AttackSuite(featurizers, {name: stored[name] for name in map(str, names)})


def spelled(names: Sequence[Choice]) -> list[Choice]:
    """In any case, and with `text` for all attacks on the text."""
    lowered = (name if ":" in str(name) else str(name).lower() for name in names)
    return [each for name in lowered for each in ([*TEXT_ATTACKS] if name == "text" else [name])]


def _built_in(ids: Sequence[str]) -> dict[str, Featurizer]:
    return {id_: FEATURIZERS[id_]() for id_ in ids if id_ in FEATURIZERS}


def _plugin(choice: Choice, stored: Sequence[str] = ()) -> dict[str, Featurizer]:
    if ":" not in (name := str(choice)):
        raise InputError(
            f"Unknown attack {name!r}. Choose from: {listing(_BUILT_IN)}, "
            "or MODULE:CLASS for your own."
        )
    plugin = load_plugin(choice)
    with failing_as(f"Attack {name!r} must be a class that takes no arguments", Exception):
        is_made = isinstance(plugin.value, Attack) and not isinstance(plugin.value, type)
        attack = plugin.value if is_made or not callable(plugin.value) else plugin.value()
    if not isinstance(attack, Attack):
        raise InputError(f"Attack {name!r} needs the methods featurize(tensor) and classifier().")
    id_, of_version_1 = (f"custom.{digest(name, s)[:16]}" for s in (plugin.source, plugin.file))
    return {of_version_1 if of_version_1 in stored else id_: UsersAttack(attack)}
