"""Tensors in a file that is trusted only if it is whole, and was written for the same key."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import safetensors.numpy
import torch

from fedasr.storage.features import checksum
from fedasr.storage.files import write_private


def save_tensors(path: Path, key: str, tensors: Mapping[str, torch.Tensor], note: str = "") -> None:
    arrays = {name: tensor.cpu().contiguous().numpy() for name, tensor in tensors.items()}
    metadata = {"note": note, "checksum": checksum(arrays, {key: note})}
    write_private(path, safetensors.numpy.save(arrays, metadata))


def load_tensors(path: Path, key: str) -> tuple[dict[str, torch.Tensor], str] | None:
    """The tensors and the note that was saved with them."""
    with (
        suppress(OSError, LookupError, TypeError, ValueError, safetensors.SafetensorError),
        safetensors.safe_open(path, "numpy") as file,
    ):
        arrays, note = {n: file.get_tensor(n) for n in file.offset_keys()}, file.metadata()["note"]
        if file.metadata()["checksum"] == checksum(arrays, {key: note}):
            return {name: torch.from_numpy(array) for name, array in arrays.items()}, note
    return None
