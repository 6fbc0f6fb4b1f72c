"""The files in an output folder."""

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from fedasr.errors import InputError
from fedasr.report.audit_page import audit_page
from fedasr.report.comparison_page import comparison_page
from fedasr.report.overview_page import overview_page
from fedasr.report.page import PAGE_FILE, Page
from fedasr.report.recommendation_page import recommendation_page
from fedasr.report.repeats_page import repeats_page
from fedasr.report.reproduction_page import reproduction_page
from fedasr.report.speech_pages import speaker_page, text_page
from fedasr.report.tables import Table
from fedasr.results.findings import (
    RESULT_FILE,
    Comparison,
    Overview,
    Report,
    Result,
    SpeakerResult,
    TextResult,
)
from fedasr.results.recommendation import Recommendation
from fedasr.results.repeats import Repeats
from fedasr.results.reproduction import Reproduction
from fedasr.storage.files import folder_name, lock_in, make_private_folder, write_private

_Repeatable = Result | SpeakerResult | TextResult | Overview | Comparison | Recommendation
Stored = Annotated[
    _Repeatable | Reproduction | Repeats[Annotated[_Repeatable, Field(discriminator="kind")]],
    Field(discriminator="kind"),
]

_PAGES: dict[str, Callable[[Any], Page]] = {
    "audit": audit_page,
    "speaker": speaker_page,
    "text": text_page,
    "overview": overview_page,
    "comparison": comparison_page,
    "recommendation": recommendation_page,
    "reproduction": reproduction_page,
    "repeats": repeats_page,
}
_PREDICTIONS_FILE = "predictions.csv"
# The result comes last: if a move is cut short, the next run finds it and moves the rest.
_FILES = (_PREDICTIONS_FILE, PAGE_FILE, "figures", "tables", RESULT_FILE)


def load_result(folder: Path) -> Stored:
    if not (folder / RESULT_FILE).is_file():
        raise InputError(f"{folder} has no {RESULT_FILE}.")
    return read_result(folder / RESULT_FILE)


def read_result(path: Path) -> Stored:
    try:
        return TypeAdapter(Stored).validate_json(path.read_bytes())
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"]))
        raise InputError(
            f"{path} is damaged or from a newer fedasr: {where} {fault['msg']}"
        ) from None


def page_of(stored: Any) -> Page:
    return _PAGES[stored.kind](stored) if stored.kind in _PAGES else stored.page()


def write_report(folder: Path, result: Any, predictions: Table | None = None) -> None:
    """A result with its page, figures and tables, while no other process writes there.

    A different result that is already there moves to `earlier/N`.
    """
    content = result.model_dump_json(indent=2) + "\n"
    with lock_in(folder, "write"):
        current = folder / RESULT_FILE
        if current.is_file() and _outcome(current.read_bytes()) != _outcome(content):
            if folder.name in _questions_of(folder.parent):
                set_aside(folder.parent)
            set_aside(folder)
        write_private(current, content)
        if predictions:
            write_private(folder / _PREDICTIONS_FILE, predictions.to_csv())
        page_of(result).write(folder)


def redraw(folder: Path) -> None:
    """The page, figures and tables of the result that is there."""
    load_result(folder)  # Before the lock, which would make the folder.
    with lock_in(folder, "write"):
        page_of(load_result(folder)).write(folder)


def set_aside(folder: Path) -> None:
    """Move its result to `earlier/N`. An overview takes a copy of those that it links to."""
    with lock_in(folder, "write"):
        if not (folder / RESULT_FILE).is_file():
            return
        numbered = (folder / "earlier" / str(number) for number in count(1))
        archive = next(path for path in numbered if not path.exists())
        make_private_folder(archive)
        for question in filter(lambda name: (folder / name).is_dir(), _questions_of(folder)):
            others = shutil.ignore_patterns("earlier", ".*")
            shutil.copytree(folder / question, archive / question, ignore=others)
        for name in _FILES:
            if (folder / name).exists():
                (folder / name).rename(archive / name)


def is_same(one: Report, other: Report) -> bool:
    return _outcome(one.model_dump_json()) == _outcome(other.model_dump_json())


def _questions_of(folder: Path) -> list[str]:
    """The folders of its overview's questions, if it holds an overview."""
    with suppress(OSError, ValueError):
        overview = Overview.model_validate_json((folder / RESULT_FILE).read_bytes())
        return list(map(folder_name, overview.questions))
    return []


def _outcome(content: bytes | str) -> object:
    """Without each `run`, which changes when the same audit is served from the store."""
    try:
        return json.loads(content, object_hook=lambda entries: entries | {"run": None})
    except ValueError:
        return content
