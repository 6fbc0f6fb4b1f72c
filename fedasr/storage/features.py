"""Features that remember which tensor they came from, and their file format."""

import json
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from fedasr.errors import AuditError
from fedasr.storage import old_formats
from fedasr.storage.sealed import DamagedFile, read_sealed, write_sealed

FORMAT_VERSION = "2"
_READABLE = ("1", FORMAT_VERSION)


class UnreadableFeatures(AuditError):
    """A feature file is missing, cut short, or of an unknown version."""


@dataclass(frozen=True)
class Features:
    """Features are what one featurizer read off some updates, with the tensor of each column."""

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
        if np.array_equal(indices, np.arange(len(self.values))):
            return self
        return Features(self.values[indices], self.widths)

    def tensors(self, names: Collection[str]) -> "Features":
        """These tensors' columns, in this order."""
        if list(names) == list(self.widths):
            return self
        blocks = dict(self.blocks())
        kept = {name: blocks[name] for name in names}
        values = np.hstack([self.values[:, :0], *kept.values()])
        return Features(values, {name: block.shape[1] for name, block in kept.items()})

    def filled(self, widths: Mapping[str, int]) -> "Features":
        """With zeros for those of these tensors that it lacks."""
        if not (lacking := {name: n for name, n in widths.items() if name not in self.widths}):
            return self
        values = np.pad(self.values, ((0, 0), (0, sum(lacking.values()))))
        return Features(values, {**self.widths, **lacking})

    def save(self, path: Path, owner: str = "") -> None:
        """`owner` says whose features these are, for `is_intact`."""
        widths = json.dumps(dict(self.widths))
        metadata = {"version": FORMAT_VERSION, "widths": widths, "owner": owner}
        write_sealed(path, {"values": self.values}, metadata)


def is_intact(path: Path, owner: str | None = None) -> bool:
    """Returns whether it holds what was saved, and was saved for this owner if one is given."""
    try:
        _, metadata = read_sealed(path, old_formats.features)
    except DamagedFile:
        return False
    return metadata.get("version") in _READABLE and owner in (None, metadata.get("owner"))


def shared_widths(all_widths: Sequence[Mapping[str, int]]) -> dict[str, int]:
    """The tensors that all have. A stale shadow has no adapters; a partial update, little else."""
    first, *others = all_widths
    shared = {name: n for name, n in first.items() if all(name in widths for widths in others)}
    for name, width in shared.items():
        if any(widths[name] != width for widths in others):
            raise UnreadableFeatures(f"An attack's number of features for {name} varies.")
    return shared


def load_features(paths: Sequence[Path], fill: bool = False) -> Features:
    """A row for each file, in a matrix that is allocated once.

    A tensor that some files lack is left out. With `fill`, it is zero in those, as if unchanged.
    """
    all_widths = [json.loads(header) for header in dict.fromkeys(_headers(paths))]
    every = {name: width for widths in all_widths for name, width in widths.items() if fill}
    widths = shared_widths([every | own for own in all_widths])
    values = np.zeros(0)
    for row, path in enumerate(paths):
        with _opened(path) as (file, header):
            features = Features(file.get_tensor("values"), json.loads(header))
        features = features.filled(every).tensors(widths)
        if row == 0:
            values = np.empty((len(paths), features.values.shape[1]), features.values.dtype)
        values[row] = features.values
    return Features(values, widths)


def stream_features(paths: Sequence[Path], columns: int) -> Iterator[np.ndarray]:
    """What `load_features` gives, but at most so many columns at a time."""
    headers = _headers(paths)
    widths = {header: json.loads(header) for header in headers}
    if len(widths) == 1:
        widths = {header: {"all": sum(each.values())} for header, each in widths.items()}
    starts = {
        header: dict(zip(each, accumulate(each.values(), initial=0), strict=False))
        for header, each in widths.items()
    }
    for name, width in shared_widths(list(widths.values())).items():
        for done in range(0, width, columns):
            count = min(columns, width - done)
            firsts = (starts[header][name] + done for header in headers)
            yield np.vstack([_columns(p, f, count) for p, f in zip(paths, firsts, strict=True)])


def _columns(path: Path, first: int, count: int) -> np.ndarray:
    with _opened(path) as (file, _):
        return file.get_slice("values")[:, first : first + count]


def _headers(paths: Sequence[Path]) -> list[str]:
    headers = []
    for path in paths:
        with _opened(path) as (_, header):
            headers.append(sys.intern(header))
    return headers


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, str]]:
    """The file, and its widths as JSON."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("version") not in _READABLE:
                raise UnreadableFeatures(f"{path} has format version {metadata.get('version')}")
            yield file, metadata["widths"]
    except (OSError, LookupError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise UnreadableFeatures(f"{path} cannot be read: {error}") from error


@dataclass(frozen=True)
class UpdateFeatures:
    """This holds all that the adversary keeps of one update."""

    features: Mapping[str, Features]
    """By the id of the featurizer."""
    moved: float
    """Of the weights that were trained, the share that changed. Rounding lowers it."""
