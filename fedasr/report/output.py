"""The files in an output folder."""

import json
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import TypeVar

from fedasr.defenses.grammar import parse_spec
from fedasr.errors import InputError, first_line
from fedasr.options.base import Options
from fedasr.report.render import described, render
from fedasr.results.base import Report
from fedasr.results.kinds import Result
from fedasr.storage import files

TRAINED_ON = "model.speakers.json"

Files = Mapping[str, str | bytes]
_Result = TypeVar("_Result", bound=Report)


def write_report(
    folder: Path, result: _Result, beside: Files | None = None, extends: bool = False
) -> _Result:
    """Writes a result with its page, figures and tables, and returns it with its words.

    A different result that is already there moves to `earlier/N`, unless this one `extends` it.
    The result gets its name last, so that no kill or full disk leaves one without its page.
    """
    result = described(result)
    content, page = result.model_dump_json(indent=2) + "\n", render(result)
    with files.lock_in(folder, "write"):
        current = folder / files.RESULT_FILE
        if not current.is_file():
            set_aside(folder, with_model=False)
        elif not extends and _outcome(current.read_bytes()) != _outcome(content):
            if folder.name in _questions_of(folder.parent):
                set_aside(folder.parent, with_model=False)
            set_aside(folder, with_model=False)
        files.write_private(folder / files.UNFINISHED_FILE, content)
        for name, other in (beside or {}).items():
            files.write_private(folder / name, other)
        page.write(folder)
        (folder / files.UNFINISHED_FILE).replace(current)
    return result


def check_inputs_stay(config: Options) -> None:
    """Refuses a run that reads a file which its own result would move to `earlier/N`."""
    names = [*files.BESIDE_A_RESULT, *(["model"] if config.command == "train" else [])]
    taken = {(config.out / name).resolve() for name in names}
    for option, value in config.record().items():
        for path in _paths_in(option, value):
            if taken & {path, *path.parents}:
                raise InputError(
                    f"--{option.replace('_', '-')} reads {path}, whose place this run's result "
                    "would take. Give another --out."
                )


def redraw(folder: Path, show_speech: bool = False) -> None:
    Result.load(folder)  # Before the lock, which would make the folder.
    with files.lock_in(folder, "write"):
        result = Result.load(folder)
        if show_speech and hasattr(result, "config"):
            result.config["show_speech"] = True
        try:
            render(result).write(folder)
        except (LookupError, ValueError, ArithmeticError, StopIteration, TypeError) as error:
            raise InputError(
                f"{folder / files.RESULT_FILE} is damaged, as its fields do not fit together: "
                f"{type(error).__name__} {first_line(error)}"
            ) from error


def set_aside(folder: Path, with_model: bool = True) -> None:
    """Moves its result to `earlier/N`. An overview takes a copy of those that it links to.

    Only a new model takes a trained model's place. Any other run may be reading it.
    """
    result, unfinished = folder / files.RESULT_FILE, folder / files.UNFINISHED_FILE
    with files.lock_in(folder, "write"):
        # A model that fedasr did not put there stays.
        model = ("model", TRAINED_ON) if with_model and (folder / TRAINED_ON).exists() else ()
        is_finished = result.is_file()
        if not (is_finished or unfinished.is_file() or model):
            return
        numbered = (folder / "earlier" / str(number) for number in count(1))
        archive = next(path for path in numbered if not path.exists())
        files.make_private_folder(archive)
        for question in filter(lambda name: (folder / name).is_dir(), _questions_of(folder)):
            others = shutil.ignore_patterns("earlier", ".*")
            shutil.copytree(folder / question, archive / question, ignore=others)
        # If the move is cut short, the next run finds the unfinished file and moves the rest.
        if is_finished:
            result.replace(unfinished)
        for name in (*model, *files.BESIDE_A_RESULT, files.UNFINISHED_FILE):
            if (folder / name).exists():
                (folder / name).rename(archive / name)
        if is_finished:
            (archive / files.UNFINISHED_FILE).rename(archive / files.RESULT_FILE)


def is_same(one: Report, other: Report) -> bool:
    return _outcome(one.model_dump_json()) == _outcome(other.model_dump_json())


def _paths_in(option: str, value: object) -> list[Path]:
    """A path stands by itself, after the name of a corpus's layout, or in a defense."""
    texts = list(map(str, value if isinstance(value, list) else [value]))
    if option in ("defense", "candidates"):
        steps = [step for text in texts for step in parse_spec(text).steps]
        texts = [setting for step in steps for setting in step.options.values() if "/" in setting]
    elif not option.endswith(("corpus", "model")):
        return []
    return [Path(re.sub(r"^[\w-]+:", "", text)).expanduser().resolve() for text in texts]


def _questions_of(folder: Path) -> list[str]:
    """The folders of its overview's questions, if it holds an overview."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads((folder / files.RESULT_FILE).read_bytes())
        linked = [*stored["questions"], *(["audio"] if stored.get("cheating") else [])]
        return list(map(files.folder_name, linked)) if stored["kind"] == "overview" else []
    return []


def _outcome(content: bytes | str) -> object:
    """Without each `given` and `run`, which can differ between two runs with one outcome."""
    try:
        return json.loads(
            content, object_hook=lambda entries: entries | {"run": None, "given": None}
        )
    except ValueError:
        return content
