"""The record that a fine-tuned model keeps of the speakers it has heard."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from fedasr.files import read_record

FILE_NAME = "fedasr-finetune.json"


class Provenance(BaseModel):
    schema_version: Literal[1] = 1
    base_model: str
    speakers: list[str]
    recordings: list[str]
    """Digests of the audio, which still match when a speaker has been renamed."""
    settings: dict[str, str | int | float]


def read_provenance(model: str) -> Provenance | None:
    path = Path(model, FILE_NAME)
    return read_record(path, Provenance) if path.is_file() else None
