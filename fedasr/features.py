"""Features that remember which tensor they came from, and their file format."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from fedasr.files import write_private

FORMAT_VERSION = "1"


class UnreadableFeatures(ValueError):
    """A feature file is missing, cut short, or of an unknown version."""


@dataclass(frozen=True)
class Features:
    values: np.ndarray
    """One row for each update."""
    widths: Mapping[str, int]
    """How many columns each tensor has, in order."""

    def blocks(self) -> Iterator[tuple[str, np.ndarray]]:
        start = 0
        for name, width in self.widths.items():
            yield name, self.values[:, start : start + width]
            start += width

    def rows(self, indices: np.ndarray | list[int]) -> "Features":
        return Features(self.values[indices], self.widths)

    def tensors(self, names: Collection[str]) -> "Features":
        kept = {name: block for name, block in self.blocks() if name in names}
        values = np.hstack([self.values[:, :0], *kept.values()])
        return Features(values, {name: block.shape[1] for name, block in kept.items()})

    def save(self, path: Path) -> None:
        metadata = {"version": FORMAT_VERSION, "widths": json.dumps(dict(self.widths))}
        content = safetensors.numpy.save({"values": np.ascontiguousarray(self.values)}, metadata)
        write_private(path, content)


def is_intact(path: Path) -> bool:
    """Checks the header against the file's size, without reading the values."""
    try:
        with safetensors.safe_open(path, "numpy"):
            return True
    except (OSError, safetensors.SafetensorError):
        return False


def load_features(paths: Sequence[Path]) -> Features:
    """The rows of these files, one row each, in a matrix that is allocated once."""
    first = load_matrix(paths[0])
    values = np.empty((len(paths), first.values.shape[1]), first.values.dtype)
    for row, path in enumerate(paths):
        features = load_matrix(path)
        if features.widths != first.widths:
            raise UnreadableFeatures(f"{path} has other columns than {paths[0]}")
        values[row] = features.values
    return Features(values, first.widths)


def load_matrix(path: Path) -> Features:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("version") != FORMAT_VERSION:
                raise UnreadableFeatures(f"{path} has format version {metadata.get('version')}")
            return Features(file.get_tensor("values"), json.loads(metadata["widths"]))
    except (OSError, safetensors.SafetensorError) as error:
        raise UnreadableFeatures(f"{path} cannot be read: {error}") from error


@dataclass(frozen=True)
class Capture:
    """All that the adversary keeps of one update."""

    features: Mapping[str, Features]
    """By the id of the featurizer."""
    moved: float
    """Of the weights in the tensors that changed, the share that did. Rounding lowers it."""
