"""Weights that a user saved, read one tensor at a time. Nothing is ever unpickled."""

import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch

from fedasr.errors import InputError, first_line
from fedasr.models.weights import LazyWeights, Weights

ORDER = "order"
"""A safetensors file sorts its names. Metadata under this key restores their order."""


def open_weights(path: Path) -> Weights:
    """A .safetensors or .npz file, or a folder as `save_pretrained` writes it."""
    paths = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not paths or paths[0].suffix.lower() not in (".safetensors", ".npz"):
        raise InputError(
            f"{path} must be a .safetensors or .npz file, or a folder with safetensors. "
            "Pickles such as .pt and .bin are never opened."
        )
    try:
        return _npz(path) if path.suffix.lower() == ".npz" else _safetensors(paths)
    except (
        OSError,
        ValueError,
        EOFError,
        zipfile.BadZipFile,
        safetensors.SafetensorError,
    ) as error:
        raise InputError(f"{path} cannot be read: {first_line(error)}") from error


def _safetensors(paths: list[Path]) -> Weights:
    holders: dict[str, Any] = {}
    for path in paths:
        file = safetensors.safe_open(path, "pt")
        order = (file.metadata() or {}).get(ORDER)
        names = json.loads(order) if order else file.keys()
        holders |= dict.fromkeys(
            sorted(names, key=int) if "".join(names).isdigit() else names, file
        )
    return LazyWeights(holders, lambda name: holders[name].get_tensor(name))


def _npz(path: Path) -> Weights:
    arrays = np.lib.npyio.NpzFile(path.open("rb"), own_fid=True, allow_pickle=False)
    # `np.savez(file, *arrays)` numbers them as Flower does, after a prefix.
    names = {name.removeprefix("arr_"): name for name in arrays.files}

    def fetch(name: str) -> torch.Tensor:
        try:
            return torch.from_numpy(arrays[names[name]])
        except (ValueError, TypeError, zipfile.BadZipFile) as error:
            raise InputError(f"{path}: {name} cannot be read: {first_line(error)}") from error

    return LazyWeights(names, fetch)
