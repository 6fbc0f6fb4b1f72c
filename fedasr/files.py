"""Where fedasr keeps files, and how it writes them."""

import os
import re
import tempfile
from itertools import takewhile
from pathlib import Path

import platformdirs

from fedasr.digests import digest
from fedasr.errors import InputError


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
