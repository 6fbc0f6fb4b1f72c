"""Weights that a user saved, read one tensor at a time. No code in them is ever run."""

import json
import pickle
import zlib
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import safetensors
import torch
from safetensors import SafetensorError

from fedasr.errors import InputError, first_line
from fedasr.models.weights import LazyWeights, Weights

ORDER = "order"
"""A safetensors file sorts its names. Metadata under this key restores their order."""

_DAMAGE = (OSError, ValueError, TypeError, EOFError, RuntimeError, BadZipFile, SafetensorError)


def open_weights(path: Path) -> Weights:
    """A .safetensors or .npz file, or a folder as `save_pretrained` writes it."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    paths = _files_in(path) if path.is_dir() else [path]
    if not paths or not (path.is_dir() or path.suffix.lower() in (".safetensors", ".npz")):
        raise InputError(
            f"{path} must be a .safetensors or .npz file, or a model's folder. "
            "Loose pickles such as .pt and .bin are never opened."
        )
    return open_checkpoint_files(paths)


def open_checkpoint_files(paths: list[Path]) -> Weights:
    read = {".npz": _npz, ".bin": _pickled}.get(paths[0].suffix.lower(), _safetensors)
    try:
        return read(paths)
    except pickle.UnpicklingError as error:
        raise InputError(f"{paths[0]} is damaged or holds more than tensors.") from error
    except _DAMAGE as error:
        raise InputError(f"{paths[0]} cannot be read: {first_line(error)}") from error


def _files_in(folder: Path) -> list[Path]:
    # Beside its weights, MMS has a file of adapters for each of its languages.
    paths = [p for p in folder.glob("*.safetensors") if not p.name.startswith("adapter.")]
    return sorted(paths or folder.glob("pytorch_model*.bin"))


def _pickled(paths: list[Path]) -> Weights:
    shards = (torch.load(path, map_location="cpu", weights_only=True) for path in paths)
    return {name: tensor for shard in shards for name, tensor in shard.items()}


def _safetensors(paths: list[Path]) -> Weights:
    holders: dict[str, Any] = {}
    for path in paths:
        file = safetensors.safe_open(path, "pt")
        order = (file.metadata() or {}).get(ORDER)
        names = json.loads(order) if order else file.keys()
        if set(names) != set(file.keys()):
            raise ValueError("its header is damaged")
        holders |= dict.fromkeys(
            sorted(names, key=int) if "".join(names).isdigit() else names, file
        )
    return LazyWeights(holders, lambda name: holders[name].get_tensor(name))


def _npz(paths: list[Path]) -> Weights:
    (path,) = paths
    arrays = np.lib.npyio.NpzFile(path.open("rb"), own_fid=True, allow_pickle=False)
    # `np.savez(file, *arrays)` numbers them as Flower does, after a prefix.
    names = {name.removeprefix("arr_"): name for name in arrays.files}

    def fetch(name: str) -> torch.Tensor:
        try:
            return torch.from_numpy(arrays[names[name]])
        except (*_DAMAGE, zlib.error) as error:
            raise InputError(f"{path}: {name} cannot be read: {first_line(error)}") from error

    return LazyWeights(names, fetch)
