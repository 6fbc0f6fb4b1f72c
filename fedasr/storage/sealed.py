"""The one way to write a file that is trusted only if it is whole: safetensors with a checksum.

The checksum guards against damage, not against forgery.
"""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
import xxhash

from fedasr.storage.files import write_private

Arrays = Mapping[str, np.ndarray]
Metadata = Mapping[str, str]
CHECKSUM = "checksum"


class DamagedFile(ValueError):
    """This error means that a file is missing, of another format, or not as it was written."""


def checksum(arrays: Arrays, metadata: Metadata) -> str:
    total = xxhash.xxh3_64(json.dumps(dict(metadata), sort_keys=True).encode())
    for name in sorted(arrays):
        total.update(f"{name}{arrays[name].dtype}{arrays[name].shape}".encode())
        total.update(arrays[name].ravel().data)
    return total.hexdigest()


def sealed(tensors: Mapping[str, Any], metadata: Metadata | None = None) -> bytes:
    """Returns the content of a file. It takes NumPy's arrays, and torch's tensors on any device."""
    arrays = {
        name: np.asarray(each if isinstance(each, np.ndarray) else each.detach().cpu(), order="C")
        for name, each in tensors.items()
    }
    metadata = metadata or {}
    return safetensors.numpy.save(arrays, {**metadata, CHECKSUM: checksum(arrays, metadata)})


def write_sealed(path: Path, tensors: Mapping[str, Any], metadata: Metadata | None = None) -> None:
    write_private(path, sealed(tensors, metadata))


def read_sealed(
    path: Path, is_old: Callable[[Arrays, Metadata], bool] | None = None
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Returns the arrays and the metadata, or raises `DamagedFile`.

    `is_old`, from `fedasr.storage.old_formats`, accepts a whole file of an earlier release.
    """
    try:
        with safetensors.safe_open(path, "numpy") as file:
            arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
            stored = file.metadata() or {}
        metadata = {key: value for key, value in stored.items() if key != CHECKSUM}
        if stored.get(CHECKSUM) == checksum(arrays, metadata):
            return arrays, metadata
        if is_old and is_old(arrays, stored):
            return arrays, metadata
    except (OSError, LookupError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise DamagedFile(str(error)) from error
    raise DamagedFile("it is damaged, or has another format")
