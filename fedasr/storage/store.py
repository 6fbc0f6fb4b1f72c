"""Features, their file format, and the store that finds an update's again by its content."""

import json
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors
import torch
from pydantic import TypeAdapter

from fedasr.errors import AuditError
from fedasr.storage import files, old_formats
from fedasr.storage.sealed import CHECKSUM, DamagedFile, checksum, read_sealed, write_sealed

_Record = TypeVar("_Record")
adapter_for: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)
FORMAT_VERSION = "2"
_READABLE = ("1", FORMAT_VERSION)


@dataclass(frozen=True)
class Features:
    """Features are what one featurizer read off some updates, with the tensor of each column."""

    values: np.ndarray
    """One row for each update."""
    widths: Mapping[str, int]
    """How many columns each tensor has, in order."""

    def blocks(self) -> Iterator[tuple[str, np.ndarray]]:
        ends = list(accumulate(self.widths.values()))
        return zip(self.widths, np.hsplit(self.values, ends), strict=False)

    def rows(self, indices: np.ndarray | list[int]) -> "Features":
        if np.array_equal(indices, np.arange(len(self.values))):
            return self
        return Features(self.values[indices], self.widths)

    def tensors(self, widths: Mapping[str, int]) -> "Features":
        """These tensors' columns, in this order. One that it lacks is zero, as if unchanged."""
        if list(widths) == list(self.widths):
            return self
        blocks, rows, dtype = dict(self.blocks()), len(self.values), self.values.dtype
        kept = (blocks.get(name, np.zeros((rows, n), dtype)) for name, n in widths.items())
        return Features(np.hstack([self.values[:, :0], *kept]), widths)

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
            raise AuditError(f"An attack's number of features for {name} varies.")
    return shared


def load_features(paths: Sequence[Path], fill: bool = False) -> Features:
    """A row for each file, in a matrix that is allocated once.

    A tensor that some files lack is left out. With `fill`, it is zero in those, as if unchanged.
    """
    all_widths = [json.loads(header) for header in dict.fromkeys(map(_header, paths))]
    every = {name: width for widths in all_widths for name, width in widths.items() if fill}
    widths = shared_widths([every | own for own in all_widths])
    values = np.zeros(0)
    for row, path in enumerate(paths):
        with _opened(path) as (file, header):
            features = Features(file.get_tensor("values"), json.loads(header)).tensors(widths)
        if row == 0:
            values = np.empty((len(paths), features.values.shape[1]), features.values.dtype)
        values[row] = features.values
    return Features(values, widths)


def stream_features(paths: Sequence[Path], columns: int) -> Iterator[np.ndarray]:
    """What `load_features` gives, but at most so many columns at a time."""
    headers = list(map(_header, paths))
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


def checksum_of(path: Path) -> str:
    with _opened(path) as (file, _):
        return file.metadata().get(CHECKSUM, "")


def _columns(path: Path, first: int, count: int) -> np.ndarray:
    with _opened(path) as (file, _):
        return file.get_slice("values")[:, first : first + count]


def _header(path: Path) -> str:
    with _opened(path) as (_, header):
        return sys.intern(header)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, str]]:
    """The file, and its widths as JSON."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("version") not in _READABLE:
                raise AuditError(f"{path} has format version {metadata.get('version')}")
            yield file, metadata["widths"]
    except (OSError, LookupError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise AuditError(f"{path} cannot be read: {error}") from error


@dataclass(frozen=True)
class UpdateFeatures:
    features: Mapping[str, Features]
    """By the id of the featurizer."""
    moved: float
    """Of the weights that were trained, the share that changed. Rounding lowers it."""


@dataclass(frozen=True)
class UpdateNotes:
    loss: float | None
    moved: float


class Store:
    """The store keeps updates' features and slow measurements on disk, by a hash of their inputs.

    Each entry has a checksum that also covers its key. One that fails it counts as absent.
    """

    def __init__(self, root: Path | None = None) -> None:
        """By default it is the one that all of this user's runs share."""
        self.root = root or files.cache_dir() / "store" / "v1"

    @contextmanager
    def scratch(self) -> Iterator["Store"]:
        """An empty store for a while. It lies in this one, so that clearing finds what is left."""
        files.check_writable(self.root, "The store (FEDASR_CACHE)")
        files.make_private_folder(self.root)
        with tempfile.TemporaryDirectory(prefix="scratch-", dir=self.root) as folder:
            yield Store(Path(folder))

    def has(self, key: str, featurizers: Iterable[str]) -> bool:
        intact = (is_intact(self.features_path(key, id_), f"{key}/{id_}") for id_ in featurizers)
        return self.notes(key) is not None and all(intact)

    def put(self, key: str, update: UpdateFeatures, loss: float | None) -> None:
        for id_, features in update.features.items():
            features.save(self.features_path(key, id_), f"{key}/{id_}")
        notes = UpdateNotes(loss, update.moved)
        _write(self.root / "updates" / key / "receipt.json", key, UpdateNotes, notes)

    def notes(self, key: str) -> UpdateNotes | None:
        return _read(self.root / "updates" / key / "receipt.json", key, UpdateNotes)

    def features(self, keys: Sequence[str], featurizer: str) -> Features:
        """Loads entries that `has` has checked."""
        return load_features([self.features_path(key, featurizer) for key in keys])

    def remembered(self, key: str, shape: type[_Record], compute: Callable[[], _Record]) -> _Record:
        """A slow measurement, such as the word errors of a trained model, made only once."""
        if (record := self.recall(key, shape)) is None:
            self.remember(key, shape, record := compute())
        return record

    def computed_once(self, key: str, shape: type[_Record], work: Callable[[], _Record]) -> _Record:
        """As `remembered`, but it waits for another process that is at the same measurement."""
        with files.lock_in(self.root / "under-way", key):
            return self.remembered(key, shape, work)

    def recall(self, key: str, shape: type[_Record]) -> _Record | None:
        return _read(self.root / "measurements" / f"{key}.json", key, shape)

    def remember(self, key: str, shape: type[_Record], record: _Record) -> None:
        _write(self.root / "measurements" / f"{key}.json", key, shape, record)

    def features_path(self, key: str, featurizer: str) -> Path:
        return self.root / "updates" / key / f"{featurizer}.safetensors"

    def tensors_path(self, key: str) -> Path:
        return self.root / "tensors" / f"{key}.safetensors"


def _write(path: Path, key: str, shape: type[_Record], record: _Record) -> None:
    text = adapter_for(shape).dump_json(record).decode()
    files.write_private(path, json.dumps({CHECKSUM: checksum({}, {key: text}), "record": text}))


def _read(path: Path, key: str, shape: type[_Record]) -> _Record | None:
    with suppress(OSError, LookupError, TypeError, ValueError):
        stored = json.loads(path.read_bytes())
        if stored[CHECKSUM] == checksum({}, {key: stored["record"]}):
            return adapter_for(shape).validate_json(stored["record"])
    return None


def save_tensors(path: Path, key: str, tensors: Mapping[str, torch.Tensor], note: str = "") -> None:
    write_sealed(path, tensors, {"key": key, "note": note})


def load_tensors(path: Path, key: str) -> tuple[dict[str, torch.Tensor], str] | None:
    try:
        arrays, metadata = read_sealed(path)
    except DamagedFile:
        return None
    if metadata.get("key") != key:
        return None
    return {name: torch.from_numpy(array) for name, array in arrays.items()}, metadata["note"]
