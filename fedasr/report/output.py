"""The files in an output folder."""

import json
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from fedasr.errors import InputError
from fedasr.files import write_private
from fedasr.report.audit_page import audit_page
from fedasr.report.comparison_page import comparison_page
from fedasr.report.overview_page import overview_page
from fedasr.report.page import Page
from fedasr.report.reproduction_page import reproduction_page
from fedasr.report.speech_pages import speaker_page, text_page
from fedasr.report.tables import Table
from fedasr.result import (
    RESULT_FILE,
    Comparison,
    Findings,
    Overview,
    Reproduction,
    Result,
    SpeakerResult,
    TextResult,
)

Stored = Annotated[
    Result | SpeakerResult | TextResult | Overview | Comparison | Reproduction,
    Field(discriminator="kind"),
]


def load_result(folder: Path) -> Stored:
    path = folder / RESULT_FILE
    if not path.is_file():
        raise InputError(f"{folder} has no {RESULT_FILE}.")
    try:
        return TypeAdapter(Stored).validate_json(path.read_bytes())
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"]))
        raise InputError(
            f"{path} is damaged or from a newer fedasr: {where} {fault['msg']}"
        ) from None


def page_of(stored: BaseModel) -> Page:
    pages: dict[type, Callable[[Any], Page]] = {
        Result: audit_page,
        SpeakerResult: speaker_page,
        TextResult: text_page,
        Overview: overview_page,
        Comparison: comparison_page,
        Reproduction: reproduction_page,
    }
    return pages[type(stored)](stored)


def write_audit(folder: Path, result: Findings, predictions: Table) -> None:
    write_result(folder, result)
    write_private(folder / "predictions.csv", predictions.to_csv())
    page_of(result).write(folder)


def write_overview(folder: Path, overview: Overview) -> None:
    write_result(folder, overview)
    page_of(overview).write(folder)


def write_result(folder: Path, result: BaseModel) -> None:
    """A different result that is already there moves to `earlier/`, with its predictions."""
    content = result.model_dump_json(indent=2) + "\n"
    current = folder / RESULT_FILE
    if current.is_file() and _outcome(current.read_bytes()) != _outcome(content.encode()):
        free = (folder / "earlier" / str(number) for number in count(1))
        archive = next(path for path in free if not path.exists())
        archive.mkdir(mode=0o700, parents=True)
        for name in (RESULT_FILE, "predictions.csv", "report.html", "figures", "tables"):
            if (folder / name).exists():
                (folder / name).rename(archive / name)
    write_private(current, content)


def _outcome(content: bytes) -> object:
    """Without each `run`, which changes when the same audit is served from the store."""
    try:
        return json.loads(content, object_hook=lambda entries: entries | {"run": None})
    except ValueError:
        return content
