"""Users' own code, named as `module:attribute`."""

import importlib
import inspect
import os
import sys
from pathlib import Path
from typing import Any

from fedasr.digests import digest
from fedasr.errors import InputError, first_line
from fedasr.imports import packages_of

USER_DIRECTORY = "FEDASR_USER_DIRECTORY"
"""How the launcher tells Flower's processes where the user was standing."""


def load_plugin(reference: str) -> Any:
    module, _, attribute = reference.partition(":")
    directory = os.environ.get(USER_DIRECTORY) or str(Path.cwd())
    # Last, so that no file of the user's hides an installed module.
    if directory not in sys.path:
        sys.path.append(directory)
    importlib.invalidate_caches()
    try:
        with packages_of(Path(directory)):
            return getattr(importlib.import_module(module), attribute)
    except Exception as error:
        raise InputError(
            f"{reference!r} could not be loaded: {type(error).__name__}: {first_line(error)}. "
            f"It should read MODULE:NAME, with the module installed or in {directory}."
        ) from error


def source_digest(plugin: Any) -> str:
    """Of the file that defines it: an edit must not be answered with stored results."""
    return digest(Path(inspect.getfile(plugin)).read_bytes().hex())
