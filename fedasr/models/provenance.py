"""Where a model comes from: the model under its adapters, and the speakers it has heard."""

import json
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from fedasr.errors import failing_as
from fedasr.storage.files import read_record, write_private

CONFIG_NAME = "adapter_config.json"
FILE_NAME = "fedasr-finetune.json"


def base_of(config_file: Path) -> str:
    with failing_as(f"{config_file} must name its model in base_model_name_or_path"):
        base = json.loads(config_file.read_bytes())["base_model_name_or_path"]
        # A relative path dates from where the adapters were trained, which is somewhere above them.
        folders = (parent / base for parent in config_file.absolute().parents)
        return next((str(f.resolve()) for f in folders if (f / "config.json").is_file()), base)


class Provenance(BaseModel):
    schema_version: Literal[1, 2] = 2
    base_model: str
    speakers: list[str]
    recordings: list[str]
    """Digests of the audio, which still match when a speaker has been renamed."""
    settings: dict[str, str | int | float]
    inputs: str = ""
    """A digest of the base weights, their settings and the transcripts. Version 1 has none."""


def read_provenance(model: str) -> Provenance | None:
    """Adapters have heard whom their model has."""
    adapters = Path(model, CONFIG_NAME)
    path = Path(base_of(adapters) if adapters.is_file() else model, FILE_NAME)
    return read_record(path, Provenance) if path.is_file() else None


class TrainedOn(BaseModel):
    """This record lies beside a model of `fedasr train`, whose own folder may be published."""

    schema_version: Literal[1] = 1
    speakers: list[str]


def trained_speakers(model: str) -> set[str]:
    path = _beside(model)
    return set(read_record(path, TrainedOn).speakers) if path.is_file() else set()


def pass_on_speakers(base: str, model: str) -> None:
    """A model that starts from another has heard all whom that one has."""
    if _beside(base).is_file():
        write_private(_beside(model), _beside(base).read_bytes())


def _beside(model: str) -> Path:
    return Path(f"{model}.speakers.json")
