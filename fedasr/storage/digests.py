"""Names and seeds that follow from content alone."""

import hashlib
import json
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from fedasr.version import library_versions

# Raise it whenever the same inputs would train to other weights.
_TRAINING_VERSION = 4
_TRAINING_LIBRARIES = ("numpy", "torch", "torchaudio", "transformers")
_LIBRARIES = (*_TRAINING_LIBRARIES, "av", "jiwer", "scikit-learn", "scipy", "soundfile")
_PACKAGES = ("attacks", "clients", "experiments", "fedasr", "server")


def digest(*parts: object) -> str:
    """Returns the SHA-256 of parts that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def store_key(kind: str, *inputs: object) -> str:
    """Returns the key of a piece of stored work. It changes with whatever could change that work.

    An "update" takes long to train, so its key outlives a release, unless `_TRAINING_VERSION` is
    raised. Any other kind is measured again after any change to the code or to a library.
    """
    if kind == "update":
        return digest(_TRAINING_VERSION, library_versions(_TRAINING_LIBRARIES), *inputs)
    return digest(kind, code_digest(), library_versions(_LIBRARIES), *inputs)


@cache
def code_digest() -> str:
    root = Path(__file__).parents[2]
    files = sorted(file for package in _PACKAGES for file in (root / package).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def derive_seed(*parts: object) -> int:
    """A 32-bit seed, the widest that NumPy's global generator takes."""
    return int(digest(*parts)[:8], 16)


def speaker_order(speakers: Iterable[str], seed: int) -> list[str]:
    """A shuffle that ignores labels and who else is there, so that tasks share their speakers."""
    return sorted(set(speakers), key=lambda speaker: digest(seed, speaker))
