"""Where fedasr keeps files, and how it writes them."""

import os
import re
import shutil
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

from fedasr.errors import InputError, failing_as
from fedasr.storage.digests import digest

_Record = TypeVar("_Record", bound=BaseModel)

Say = Callable[[str], None]

RESULT_FILE, PAGE_FILE = "result.json", "report.html"
UNFINISHED_FILE = "result.json.unfinished"
"""A result has this name until its page is whole."""
_PREDICTIONS = "predictions.csv"
BESIDE_A_RESULT = (_PREDICTIONS, PAGE_FILE, "figures", "tables", "sound")
_POLL_SECONDS = 0.2


def quiet(text: str) -> None:
    """A `Say` that nobody hears."""


def cache_dir() -> Path:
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

    It refuses a folder with files of the user's that a result would replace. A run that writes
    nothing leaves no folder behind.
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


def write_private(path: Path, content: bytes | str, *, durable: bool = False) -> None:
    """Write a file whole or not at all, readable by its owner only.

    Features and predictions describe people, and a killed run must not leave half a file. A
    `durable` file also survives a power cut from the moment that this returns.
    """
    make_private_folder(path.parent)
    handle, draft = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=".part")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            if durable:
                file.flush()
                os.fsync(handle)
        Path(draft).replace(path)
        if durable:
            # The new name is an entry of the folder.
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
    finally:
        Path(draft).unlink(missing_ok=True)


def read_record(path: Path, shape: type[_Record]) -> _Record:
    with failing_as(f"{path} is damaged or from a newer fedasr", ValidationError):
        return shape.model_validate_json(path.read_bytes())


def free_bytes(folder: Path) -> int:
    """The folder need not exist yet."""
    return shutil.disk_usage(next(filter(Path.exists, (folder, *folder.parents)))).free


def check_writable(folder: Path, role: str) -> None:
    """Refuse now, rather than after an hour of training. Creates nothing."""
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise InputError(f"{role} cannot be made at {folder}: {existing} is a file.")
    if not os.access(existing, os.W_OK):
        raise InputError(f"{role} cannot be written at {folder}.")


def check_output(folder: Path) -> None:
    check_writable(folder, "The output folder")
    if any((folder / name).exists() for name in (RESULT_FILE, UNFINISHED_FILE)):
        return
    for name in BESIDE_A_RESULT:
        if os.path.lexists(folder / name) and not _is_kept_by_a_capture(folder / name):
            raise InputError(
                f"{folder} has its own {name}, which a result would replace. Give another --out."
            )


def _is_kept_by_a_capture(path: Path) -> bool:
    """A live adversary writes its predictions twice: into its folder, and into that of the run."""
    copies = (run.with_name(_PREDICTIONS) for run in path.parent.glob("*/run.json"))
    if path.name != _PREDICTIONS or not path.is_file():
        return False
    return any(copy.is_file() and copy.read_bytes() == path.read_bytes() for copy in copies)


def check_replaceable(path: Path, start: str) -> None:
    """Refuses to write over anything but an earlier file of the same kind, known by its start."""
    check_writable(path.parent, "The output file")
    if not os.path.lexists(path):
        return
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(start.encode())) in (start.encode(), b""):
                return
    raise InputError(f"fedasr did not write {path}, and will not replace it. Give another --out.")


def folder_name(text: str) -> str:
    """Users' text as one harmless path component. Different texts keep different names."""
    safe = re.sub(r"[^a-z0-9_-]+", "-", text.lower()).strip("-")[:60]
    return safe if safe and safe == text else f"{safe}-{digest(text)[:6]}".lstrip("-")


def absolute_model(name: str) -> str:
    """A folder is made absolute; a Hub id stays as it is."""
    folder = Path(name).expanduser()
    return str(folder.resolve()) if folder.exists() or name.startswith((".", "~")) else name
