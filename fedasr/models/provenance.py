"""The record that a fine-tuned model keeps of the speakers it has heard."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from fedasr.errors import InputError, first_line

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
    if not path.is_file():
        return None
    try:
        return Provenance.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise InputError(
            f"{path} is damaged or from a newer fedasr: {first_line(error)}"
        ) from error
