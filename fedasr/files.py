"""Where fedasr keeps files, and how it writes them."""

import os
import re
import tempfile
from itertools import takewhile
from pathlib import Path
from typing import TypeVar

import platformdirs
from pydantic import BaseModel, ValidationError

from fedasr.digests import digest
from fedasr.errors import InputError, first_line

_Record = TypeVar("_Record", bound=BaseModel)


def cache_dir() -> Path:
    """The root of the feature store and the demo corpus."""
    chosen = os.environ.get("FEDASR_CACHE") or platformdirs.user_cache_dir("fedasr")
    return Path(chosen).expanduser().absolute()


def write_private(path: Path, content: bytes | str) -> None:
    """Write a file whole or not at all, readable by its owner only.

    Features and predictions describe people, and a killed run must not leave half a file.
    """
    for folder in reversed(list(takewhile(lambda folder: not folder.exists(), path.parents))):
        folder.mkdir(mode=0o700, exist_ok=True)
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


def folder_name(text: str) -> str:
    """Users' text as one harmless path component. Different texts keep different names."""
    safe = re.sub(r"[^a-z0-9_-]+", "-", text.lower()).strip("-")[:60]
    return safe if safe and safe == text else f"{safe}-{digest(text)[:6]}".lstrip("-")


def absolute_model(name: str) -> str:
    """A folder is made absolute; a Hub id stays as it is."""
    folder = Path(name).expanduser()
    return str(folder.resolve()) if folder.exists() or name.startswith((".", "~")) else name
