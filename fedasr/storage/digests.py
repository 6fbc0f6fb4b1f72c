"""Names and seeds that follow from content alone."""

import hashlib
import json
from collections.abc import Iterable
from functools import cache
from pathlib import Path


def digest(*parts: object) -> str:
    """SHA-256 of JSON-serializable parts."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


@cache
def code_digest() -> str:
    """Of the packages that decide a result."""
    root = Path(__file__).parents[2]
    files = (f for name in ("attacks", "fedasr", "server") for f in (root / name).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()


def derive_seed(*parts: object) -> int:
    """A 32-bit seed, the widest that NumPy's global generator takes."""
    return int(digest(*parts)[:8], 16)


def speaker_order(speakers: Iterable[str], seed: int) -> list[str]:
    """A shuffle that ignores labels and who else is there, so that tasks share their speakers."""
    return sorted(set(speakers), key=lambda speaker: digest(seed, speaker))
