"""The files in an output folder."""

import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

from fedasr.errors import InputError, first_line
from fedasr.report.report import Report
from fedasr.storage.files import (
    BESIDE_A_RESULT,
    RESULT_FILE,
    folder_name,
    lock_in,
    make_private_folder,
    write_private,
)

TRAINED_ON = "model.speakers.json"
# The result comes last: if a move is cut short, the next run finds it and moves the rest.
_FILES = (*BESIDE_A_RESULT, RESULT_FILE)


def write_report(
    folder: Path, result: Report, files: Mapping[str, str | bytes] | None = None
) -> None:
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
        for name, other in (files or {}).items():
            write_private(folder / name, other)
        result.page().write(folder)


def redraw(folder: Path, show_speech: bool = False) -> None:
    """Draw the page, figures and tables of the result that is there."""
    Report.load(folder)  # Before the lock, which would make the folder.
    with lock_in(folder, "write"):
        result = Report.load(folder)
        if show_speech and hasattr(result, "config"):
            result.config["show_speech"] = True
        try:
            result.page().write(folder)
        except (LookupError, ValueError, ArithmeticError, StopIteration, TypeError) as error:
            raise InputError(
                f"{folder / RESULT_FILE} is damaged, as its fields do not fit together: "
                f"{type(error).__name__} {first_line(error)}"
            ) from error


def set_aside(folder: Path) -> None:
    """Move its result to `earlier/N`. An overview takes a copy of those that it links to."""
    with lock_in(folder, "write"):
        if not any((folder / name).is_file() for name in (RESULT_FILE, TRAINED_ON)):
            return
        numbered = (folder / "earlier" / str(number) for number in count(1))
        archive = next(path for path in numbered if not path.exists())
        make_private_folder(archive)
        for question in filter(lambda name: (folder / name).is_dir(), _questions_of(folder)):
            others = shutil.ignore_patterns("earlier", ".*")
            shutil.copytree(folder / question, archive / question, ignore=others)
        # A model that fedasr did not put there stays.
        is_trained = (folder / TRAINED_ON).exists()
        for name in ("model", TRAINED_ON) * is_trained + _FILES:
            if (folder / name).exists():
                (folder / name).rename(archive / name)


def is_same(one: Report, other: Report) -> bool:
    return _outcome(one.model_dump_json()) == _outcome(other.model_dump_json())


def _questions_of(folder: Path) -> list[str]:
    """The folders of its overview's questions, if it holds an overview."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads((folder / RESULT_FILE).read_bytes())
        linked = [*stored["questions"], *(["audio"] if stored.get("cheating") else [])]
        return list(map(folder_name, linked)) if stored["kind"] == "overview" else []
    return []


def _outcome(content: bytes | str) -> object:
    """Without each `run`, which changes when the same audit is served from the store."""
    try:
        return json.loads(content, object_hook=lambda entries: entries | {"run": None})
    except ValueError:
        return content
