"""The feature store: each update is computed once, and found again by its content."""

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from pydantic import TypeAdapter

from fedasr.storage import old_formats
from fedasr.storage.features import Features, UpdateFeatures, is_intact, load_features
from fedasr.storage.files import (
    cache_dir,
    check_writable,
    lock_in,
    make_private_folder,
    write_private,
)
from fedasr.storage.sealed import CHECKSUM, DamagedFile, checksum, read_sealed, write_sealed

_Record = TypeVar("_Record")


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
        self.root = root or cache_dir() / "store" / "v1"

    @contextmanager
    def scratch(self) -> Iterator["Store"]:
        """An empty store for a while. It lies in this one, so that clearing finds what is left."""
        check_writable(self.root, "The store (FEDASR_CACHE)")
        make_private_folder(self.root)
        with tempfile.TemporaryDirectory(prefix="scratch-", dir=self.root) as folder:
            yield Store(Path(folder))

    def has(self, key: str, featurizers: Iterable[str]) -> bool:
        return self.notes(key) is not None and all(
            is_intact(self.features_path(key, id_), f"{key}/{id_}") for id_ in featurizers
        )

    def put(self, key: str, update: UpdateFeatures, loss: float | None) -> None:
        for id_, features in update.features.items():
            features.save(self.features_path(key, id_), f"{key}/{id_}")
        _write(self._notes_path(key), key, UpdateNotes, UpdateNotes(loss, update.moved))

    def notes(self, key: str) -> UpdateNotes | None:
        return _read(self._notes_path(key), key, UpdateNotes)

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
        with lock_in(self.root / "under-way", key):
            return self.remembered(key, shape, work)

    def recall(self, key: str, shape: type[_Record]) -> _Record | None:
        return _read(self._measurement_path(key), key, shape)

    def remember(self, key: str, shape: type[_Record], record: _Record) -> None:
        _write(self._measurement_path(key), key, shape, record)

    def features_path(self, key: str, featurizer: str) -> Path:
        return self.root / "updates" / key / f"{featurizer}.safetensors"

    def _measurement_path(self, key: str) -> Path:
        return self.root / "measurements" / f"{key}.json"

    def _notes_path(self, key: str) -> Path:
        return self.root / "updates" / key / "receipt.json"

    def tensors_path(self, key: str) -> Path:
        return self.root / "tensors" / f"{key}.safetensors"


_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def _write(path: Path, key: str, shape: type[_Record], record: _Record) -> None:
    text = _adapter(shape).dump_json(record).decode()
    write_private(path, json.dumps({CHECKSUM: checksum({}, {key: text}), "record": text}))


def _read(path: Path, key: str, shape: type[_Record]) -> _Record | None:
    with suppress(OSError, LookupError, TypeError, ValueError):
        stored = json.loads(path.read_bytes())
        if stored[CHECKSUM] == checksum({}, {key: stored["record"]}):
            return _adapter(shape).validate_json(stored["record"])
    return None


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
