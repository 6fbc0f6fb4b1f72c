"""Where fedasr keeps files, and how it writes them."""

import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count, takewhile
from pathlib import Path
from typing import TypeVar

import filelock
import platformdirs
from pydantic import BaseModel, ValidationError

from fedasr.errors import InputError, first_line
from fedasr.storage.digests import digest

_Record = TypeVar("_Record", bound=BaseModel)

Say = Callable[[str], None]

RESULT_FILE, PAGE_FILE = "result.json", "report.html"
BESIDE_A_RESULT = ("predictions.csv", PAGE_FILE, "figures", "tables", "sound")
_POLL_SECONDS = 0.2


def quiet(text: str) -> None:
    """A `Say` that nobody hears."""


def cache_dir() -> Path:
    """The root of the feature store and the demo corpus."""
    chosen = os.environ.get("FEDASR_CACHE") or platformdirs.user_cache_dir("fedasr")
    return Path(chosen).expanduser().absolute()


def make_private_folder(path: Path) -> list[Path]:
    """Returns the folders that it had to make, the innermost first."""
    absent = list(takewhile(lambda folder: not folder.exists(), (path, *path.parents)))
    for folder in reversed(absent):
        folder.mkdir(mode=0o700, exist_ok=True)
    return absent


@contextmanager
def occupied(folder: Path, say: Say = quiet) -> Iterator[None]:
    """An output folder, for the whole of a run. Another run waits its turn; this one may nest.

    A run that writes nothing leaves no folder behind.
    """
    check_output(folder)
    for attempt in count():
        made, lock = make_private_folder(folder), lock_in(folder, "run")
        # The run before may just have taken the folder away.
        with suppress(filelock.Timeout, FileNotFoundError):
            lock.acquire(blocking=False)
            break
        if attempt == 0:
            say(f"Another run is writing to {folder}. This one waits for it to end.")
        time.sleep(_POLL_SECONDS)
    try:
        yield
    finally:
        with suppress(OSError):
            if made and len(list(folder.iterdir())) == 1:
                Path(lock.lock_file).unlink()
                for each in made:
                    each.rmdir()
        lock.release()


def lock_in(folder: Path, purpose: str) -> filelock.BaseFileLock:
    """The system releases it when its process ends, however that ends."""
    make_private_folder(folder)
    return filelock.FileLock(folder.resolve() / f".{purpose}.lock", mode=0o600, is_singleton=True)


def write_private(path: Path, content: bytes | str) -> None:
    """Write a file whole or not at all, readable by its owner only.

    Features and predictions describe people, and a killed run must not leave half a file.
    """
    make_private_folder(path.parent)
    handle, draft = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=".part")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)


def read_record(path: Path, shape: type[_Record]) -> _Record:
    try:
        return shape.model_validate_json(path.read_bytes())
    except ValidationError as error:
        fault = first_line(error)
        raise InputError(f"{path} is damaged or from a newer fedasr: {fault}") from error


def check_writable(folder: Path, role: str) -> None:
    """Refuse now, rather than after an hour of training. Creates nothing."""
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise InputError(f"{role} cannot be made at {folder}: {existing} is a file.")
    if not os.access(existing, os.W_OK):
        raise InputError(f"{role} cannot be written at {folder}.")


def check_output(folder: Path, capture: Path | None = None) -> None:
    """A result takes over some names in its folder, which must not be the user's own files."""
    check_writable(folder, "The output folder")
    taken = [name for name in BESIDE_A_RESULT if (folder / name).exists()]
    # A live adversary leaves its predictions there, and keeps a copy.
    is_capture = capture is not None and folder.resolve() == capture.resolve()
    if taken and not (is_capture or (folder / RESULT_FILE).exists()):
        raise InputError(
            f"{folder} has its own {taken[0]}, which a result would replace. Give another --out."
        )


def folder_name(text: str) -> str:
    """Users' text as one harmless path component. Different texts keep different names."""
    safe = re.sub(r"[^a-z0-9_-]+", "-", text.lower()).strip("-")[:60]
    return safe if safe and safe == text else f"{safe}-{digest(text)[:6]}".lstrip("-")


def absolute_model(name: str) -> str:
    """A folder is made absolute; a Hub id stays as it is."""
    folder = Path(name).expanduser()
    return str(folder.resolve()) if folder.exists() or name.startswith((".", "~")) else name
