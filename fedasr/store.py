"""The feature store: each update is computed once, and found again by its content."""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypeVar

import safetensors.torch
from pydantic import TypeAdapter

from fedasr.features import Features, UpdateFeatures, is_intact, load_features
from fedasr.files import cache_dir, write_private
from fedasr.models.weights import Weights

_VERSION = "v1"
_Record = TypeVar("_Record")


@dataclass(frozen=True)
class UpdateNotes:
    """What the simulation notes about an update, beside the adversary's features."""

    loss: float | None
    moved: float


class Store:
    def __init__(self) -> None:
        self.root = cache_dir() / "store" / _VERSION

    def has(self, key: str, featurizers: Iterable[str]) -> bool:
        return self.notes(key) is not None and all(
            is_intact(self.features_path(key, featurizer)) for featurizer in featurizers
        )

    def put(self, key: str, update: UpdateFeatures, loss: float | None) -> None:
        for featurizer, features in update.features.items():
            features.save(self.features_path(key, featurizer))
        write_private(self._notes_path(key), json.dumps(asdict(UpdateNotes(loss, update.moved))))

    def notes(self, key: str) -> UpdateNotes | None:
        try:
            return UpdateNotes(**json.loads(self._notes_path(key).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def features(self, keys: Sequence[str], featurizer: str) -> Features:
        return load_features([self.features_path(key, featurizer) for key in keys])

    def put_aggregate(self, key: str, weights: Weights) -> None:
        write_private(self._aggregate_path(key), safetensors.torch.save(dict(weights)))

    def aggregate(self, key: str) -> Weights | None:
        path = self._aggregate_path(key)
        return safetensors.torch.load_file(path) if is_intact(path) else None

    def remembered(self, key: str, shape: type[_Record], compute: Callable[[], _Record]) -> _Record:
        """A slow measurement, such as the word errors of a trained model, made only once."""
        path, adapter = self.root / "measurements" / f"{key}.json", TypeAdapter(shape)
        with suppress(OSError, ValueError):
            return adapter.validate_json(path.read_bytes())
        record = compute()
        write_private(path, adapter.dump_json(record))
        return record

    def features_path(self, key: str, featurizer: str) -> Path:
        return self.root / "updates" / key / f"{featurizer}.safetensors"

    def _notes_path(self, key: str) -> Path:
        return self.root / "updates" / key / "receipt.json"

    def _aggregate_path(self, key: str) -> Path:
        return self.root / "aggregates" / f"{key}.safetensors"
