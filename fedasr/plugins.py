"""Users' own code, named as `module:attribute`."""

import importlib
import importlib.util
import inspect
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from fedasr.digests import digest
from fedasr.errors import InputError, first_line
from fedasr.imports import PACKAGES, ROOT

USER_DIRECTORY = "FEDASR_USER_DIRECTORY"
"""How the launcher tells Flower's processes where the user was standing."""


def load_plugin(reference: str) -> Any:
    module, _, attribute = reference.partition(":")
    directory = os.environ.get(USER_DIRECTORY) or str(Path.cwd())
    # Last, so that a `server.py` or `clients.py` of the user's does not hide our packages.
    if directory not in sys.path:
        sys.path.append(directory)
    importlib.invalidate_caches()
    try:
        return getattr(_import(module, directory), attribute)
    except Exception as error:
        raise InputError(
            f"{reference!r} could not be loaded: {type(error).__name__}: {first_line(error)}. "
            f"It should read MODULE:NAME, with the module installed or in {directory}."
        ) from error


def source_digest(plugin: Any) -> str:
    """Of the file that defines it: an edit must not be answered with stored results."""
    return digest(Path(inspect.getfile(plugin)).read_bytes().hex())


def _import(module: str, directory: str) -> ModuleType:
    """A user's module that is named like one of our packages is loaded under an alias."""
    top = module.partition(".")[0]
    found = PathFinder.find_spec(top, [directory]) if top in PACKAGES else None
    if not (found and found.origin) or Path(directory).resolve() == ROOT.resolve():
        return importlib.import_module(module)
    alias = f"users_{top}"
    spec = importlib.util.spec_from_file_location(alias, found.origin)
    if spec and spec.loader and alias not in sys.modules:
        sys.modules[alias] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[alias])
    return importlib.import_module(f"users_{module}")
