"""Tensors in a file that counts as absent unless it is whole, and was written for the same key."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch

from fedasr.storage import old_formats
from fedasr.storage.sealed import DamagedFile, read_sealed, write_sealed


def save_tensors(path: Path, key: str, tensors: Mapping[str, torch.Tensor], note: str = "") -> None:
    write_sealed(path, tensors, {"key": key, "note": note})


def load_tensors(path: Path, key: str) -> tuple[dict[str, torch.Tensor], str] | None:
    """Returns the tensors and the note that was saved with them."""
    try:
        arrays, metadata = read_sealed(path, partial(old_formats.checkpoint, key=key))
    except DamagedFile:
        return None
    if metadata.get("key", key) != key:
        return None
    return {name: torch.from_numpy(array) for name, array in arrays.items()}, metadata["note"]
