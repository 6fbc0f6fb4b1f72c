"""How to read what earlier releases wrote.

A function that takes arrays is an `is_old` for `read_sealed`. It says whether the file is whole.
"""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from fedasr.errors import counted
from fedasr.storage.sealed import CHECKSUM, Arrays, Metadata

_MOST_COSINE = 3e-4


def features(arrays: Arrays, metadata: Metadata) -> bool:
    """Version 1 has no checksum, so only its shape can be checked."""
    width = sum(json.loads(metadata["widths"]).values())
    return metadata["version"] == "1" and arrays["values"].shape[1] == width


def attack(arrays: Arrays, metadata: Metadata) -> bool:
    """Version 1 has no checksum."""
    return CHECKSUM not in metadata and json.loads(metadata["fedasr-attack"])["schema_version"] == 1


def global_weights(arrays: Arrays, metadata: Metadata, capture_version: int) -> bool:
    """A capture's W_g had no checksum up to version 2, and then a SHA-256."""
    if CHECKSUM not in metadata:
        return capture_version <= 2
    return metadata[CHECKSUM] == _sha256(arrays, json.loads(metadata["order"]))


def capture_entry(stored: Any) -> Any:
    """Up to version 4, an entry had an `id` or a `cohort`, and only counted its unread arrays."""
    if not (isinstance(stored, dict) and "id" in stored):
        return stored
    unread = [counted(stored["unread"], "tensor")] if stored.get("unread") else []
    return stored | {"senders": stored.get("cohort") or [stored["id"]], "unread": unread}


def subspace(arrays: Arrays, metadata: Metadata) -> bool:
    """Release 0.3.0 wrote a SHA-256, and 0.2.0 no checksum."""
    if (stated := metadata.get("fedasr-subspace")) != "1":
        return stated == _sha256(arrays, sorted(arrays))
    # Eigenvectors are orthogonal, and damage hardly ever leaves them so.
    return all(_is_orthogonal(m.T if name.endswith(".U") else m) for name, m in arrays.items())


def _is_orthogonal(rows: np.ndarray) -> bool:
    with np.errstate(all="ignore"):
        units = rows / np.linalg.norm(rows, axis=1, keepdims=True)
        return np.allclose(units @ units.T, np.eye(len(rows)), atol=_MOST_COSINE)


def _sha256(arrays: Arrays, order: Iterable[str]) -> str:
    content = hashlib.sha256()
    for name in order:
        content.update(f"{name}{arrays[name].shape}".encode())
        content.update(arrays[name].data)
    return content.hexdigest()
