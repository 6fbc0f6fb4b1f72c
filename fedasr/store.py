"""The feature store: each update is computed once, and found again by its content."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import safetensors.torch

from fedasr.features import Capture, Features, is_intact, load_features
from fedasr.files import cache_dir, write_private
from fedasr.models.weights import Weights

_VERSION = "v1"


@dataclass(frozen=True)
class Receipt:
    """What the simulation notes about an update, beside the adversary's features."""

    loss: float
    moved: float


class Store:
    def __init__(self) -> None:
        self.root = cache_dir() / "store" / _VERSION

    def has(self, key: str, featurizers: Iterable[str]) -> bool:
        return self.receipt(key) is not None and all(
            is_intact(self._features_path(key, featurizer)) for featurizer in featurizers
        )

    def put(self, key: str, capture: Capture, loss: float) -> None:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for featurizer, features in capture.features.items():
            features.save(self._features_path(key, featurizer))
        write_private(self._receipt_path(key), json.dumps(asdict(Receipt(loss, capture.moved))))

    def receipt(self, key: str) -> Receipt | None:
        try:
            return Receipt(**json.loads(self._receipt_path(key).read_bytes()))
        except (OSError, ValueError):
            return None

    def features(self, keys: Sequence[str], featurizer: str) -> Features:
        return load_features([self._features_path(key, featurizer) for key in keys])

    def put_aggregate(self, key: str, weights: Weights) -> None:
        write_private(self._aggregate_path(key), safetensors.torch.save(dict(weights)))

    def aggregate(self, key: str, order: Iterable[str]) -> Weights | None:
        if not is_intact(path := self._aggregate_path(key)):
            return None
        weights = safetensors.torch.load_file(path)
        return {name: weights[name] for name in order}

    def _features_path(self, key: str, featurizer: str) -> Path:
        return self.root / "updates" / key / f"{featurizer}.safetensors"

    def _receipt_path(self, key: str) -> Path:
        return self.root / "updates" / key / "receipt.json"

    def _aggregate_path(self, key: str) -> Path:
        return self.root / "aggregates" / f"{key}.safetensors"
