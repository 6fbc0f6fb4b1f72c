"""Importing our top-level packages beside a user's own `server.py` or `clients.py`."""

import importlib.util
import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

PACKAGES = ("attacks", "clients", "experiments", "server")
ROOT = Path(__file__).parents[2]

_lock = threading.RLock()
_set_aside: dict[tuple[str, Path | None], dict[str, ModuleType]] = {}
"""A top-level module with its submodules, by its name and file."""


@contextmanager
def packages_of(directory: Path, names: Collection[str] = PACKAGES) -> Iterator[None]:
    """Meanwhile, those of `PACKAGES` that this directory has are imported from there.

    Afterwards each name is its earlier owner's again. So the public API must not import from
    these packages inside functions. Other threads see the change too, so ask for few `names`.
    """
    with _lock:
        found = {
            name: PathFinder.find_spec(name, [str(directory)]) for name in PACKAGES if name in names
        }
        specs = {name: s for name, s in found.items() if _file(s) not in (None, _owner(name))}
        earlier = {name: _owner(name) for name in specs}
        finder: Any = SimpleNamespace(find_spec=lambda name, *_: specs.get(name))
        for name, spec in specs.items():
            _hand_over(name, earlier[name], _file(spec))
        # A new list, as another thread may be walking the old one.
        sys.meta_path = [finder, *sys.meta_path]
        try:
            yield
        finally:
            sys.meta_path = [other for other in sys.meta_path if other is not finder]
            for name, spec in specs.items():
                _hand_over(name, _file(spec), earlier[name])


def _owner(name: str) -> Path | None:
    """The file that importing this name gives."""
    loaded = sys.modules.get(name)
    return _file(loaded.__spec__ if loaded else importlib.util.find_spec(name))


def _file(spec: ModuleSpec | None) -> Path | None:
    return Path(spec.origin).resolve() if spec and spec.origin else None


def _hand_over(package: str, old: Path | None, new: Path | None) -> None:
    # A copy, as Flower starts Ray on another thread, which imports meanwhile.
    names = [name for name in sys.modules.copy() if name.partition(".")[0] == package]
    _set_aside[package, old] = {name: sys.modules.pop(name) for name in names}
    sys.modules.update(_set_aside.pop((package, new), {}))
