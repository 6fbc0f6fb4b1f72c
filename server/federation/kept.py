"""Whole updates on disk, for `--keep updates`: each W_s, and once each model that was sent."""

import json
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch

from fedasr.errors import InputError
from fedasr.models.layout import Layout
from fedasr.models.weights import Weights
from fedasr.storage.sealed import DamagedFile, read_sealed, write_sealed
from fedasr.storage.store import adapter_for
from fedasr.training.global_model import GlobalModel


@dataclass
class KeptUpdates:
    folder: Path

    def __post_init__(self) -> None:
        self._model = lru_cache(2)(self._read_model)

    def has(self, key: str) -> bool:
        return self._path(key).is_file()

    def put(self, key: str, after: Weights, sent: GlobalModel, common: GlobalModel | None) -> None:
        for model in filter(None, (sent, common)):
            if not self.has(model.hash):
                layout = adapter_for(Layout).dump_json(model.layout).decode()
                write_sealed(self._path(model.hash), model.weights, {"layout": layout})
        starts = {"sent": sent.hash, "common": common.hash if common else ""}
        write_sealed(self._path(key), after, starts)

    def open(self, key: str) -> tuple[Weights, GlobalModel, GlobalModel | None]:
        """Returns what was `put`."""
        after, starts = self._read(key)
        weights, layout = self._model(starts["sent"])
        common = None
        if starts["common"]:
            common = GlobalModel(*self._model(starts["common"]), frozenset(after))
        return after, GlobalModel(weights, layout, frozenset(after)), common

    def _read_model(self, name: str) -> tuple[Weights, Layout]:
        weights, metadata = self._read(name)
        return weights, adapter_for(Layout).validate_python(json.loads(metadata["layout"]))

    def _read(self, name: str) -> tuple[Weights, dict[str, str]]:
        try:
            arrays, metadata = read_sealed(self._path(name))
        except DamagedFile as error:
            raise InputError(f"{self._path(name)} cannot be read: {error}.") from error
        return {name: torch.from_numpy(array) for name, array in arrays.items()}, metadata

    def _path(self, name: str) -> Path:
        return self.folder / "weights" / f"{name}.safetensors"
