"""Users' own code, given as an object or named as MODULE:NAME, with a digest of what runs.

Our top-level packages can be imported beside a user's own `server.py` or `clients.py`.
"""

import ast
import importlib.util
import inspect
import os
import re
import sys
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from itertools import count
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import psutil

from fedasr.errors import InputError, failing_as
from fedasr.storage.digests import digest

PACKAGES = ("attacks", "clients", "experiments", "server")
ROOT = Path(__file__).parents[1]
USER_DIRECTORY = "FEDASR_USER_DIRECTORY"
"""How the launcher tells Flower's processes where the user was standing."""
_PLAIN_VALUE = re.compile(r"[\w. ()\[\]-]{1,24}")
_SETTINGS_SHOWN = 4

_lock = threading.RLock()
_set_aside: dict[tuple[str, Path | None], dict[str, ModuleType]] = {}
"""A top-level module with its submodules, by its name and file."""
_executed: dict[str, tuple[Path, str]] = {}
"""For each of the user's modules, the file and the text that it was run from."""
_added_to_path: list[str] = []


@contextmanager
def packages_of(directory: Path, names: Collection[str] = PACKAGES) -> Iterator[None]:
    """Meanwhile, those of `PACKAGES` that this directory has are imported from there.

    Afterwards each name is its earlier owner's again. So the public API must not import from
    these packages inside functions. Other threads see the change too, so ask for few `names`.
    """
    with _lock:
        ours = [name for name in PACKAGES if name in names]
        found = {name: PathFinder.find_spec(name, [str(directory)]) for name in ours}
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


class Given:
    """An object, with the name that tables show for it, such as `object:Drop(share=0.9)`."""

    def __init__(self, name: str, value: Any) -> None:
        self.name, self.value = name, value

    def __str__(self) -> str:
        return self.name


Choice = str | Given


def choices(values: Any, taken: dict[str, Given] | None = None) -> tuple[Choice, ...]:
    """From one or a list of names and objects. `None` stands for nothing.

    Objects that look alike are numbered, as what tells them apart may be hidden. `taken` holds the
    names that are in use, and gets the new ones.
    """
    known = {} if taken is None else taken

    def choice(value: Any) -> Choice:
        if isinstance(value, Choice):
            return value
        name = re.sub(r"\W", "", getattr(value, "__name__", type(value).__name__))
        names = (f"object:{name}{f'_{n}' if n > 1 else ''}{_settings(value)}" for n in count(1))
        free = next(each for each in names if each not in known or known[each].value is value)
        return known.setdefault(free, Given(free, value))

    listed = values if isinstance(values, list | tuple) else [values]
    return tuple(choice(value) for value in listed if value is not None)


def _settings(value: Any, depth: int = 3) -> str:
    """For the reader of a table: an instance's arguments, numbers and words, but no default."""
    if not depth or inspect.isclass(value) or inspect.isroutine(value):
        return ""
    inits = filter(inspect.isfunction, (vars(c).get("__init__") for c in type(value).__mro__[::-1]))
    usual = {n: p.default for init in inits for n, p in inspect.signature(init).parameters.items()}
    shown = []
    for key, own in getattr(value, "__dict__", {}).items():
        is_plain, name = isinstance(own, int | float | str) and key[0] != "_", key.lstrip("_")
        # Flower puts functions of its own in place of a default of None.
        is_stock = inspect.isfunction(own) and own.__module__.startswith("flwr.")
        if (name in usual or is_plain) and not is_stock and repr(own) != repr(usual.get(name, ...)):
            shown.append(f"{name}={_word(own, depth - 1)}")
    rest = [digest(shown)[:8]] if len(shown) > _SETTINGS_SHOWN else []
    return f"({' '.join(shown[:_SETTINGS_SHOWN] + rest)})" if shown else ""


def _word(setting: Any, depth: int) -> str:
    """A setting that is long, or could be taken for part of a spec, is shown as a digest."""
    if hasattr(setting, "__name__") or repr(setting) == object.__repr__(setting):
        return getattr(setting, "__name__", type(setting).__name__) + _settings(setting, depth)
    ordered = sorted(setting, key=str) if isinstance(setting, set | frozenset) else setting
    text = re.sub(r",(?= )| at 0x\w+", "", str(ordered))
    return text if _PLAIN_VALUE.fullmatch(text) else digest(text)[:8]


def names_code(name: Choice) -> bool:
    """Returns whether this is an object or a MODULE:NAME, which are all that can be loaded."""
    return ":" in str(name) and not Path(str(name)).is_absolute()


@dataclass(frozen=True)
class Plugin:
    value: Any
    source: str
    """A digest of its module, and of the user's modules that this imports."""
    file: str
    """A digest of its own file alone, by which version 1 of the formats knows it."""


def load_plugin(reference: Choice) -> Plugin:
    """Code that was edited since this process imported it is run anew."""
    if isinstance(reference, Given):
        return Plugin(reference.value, digest(reference.name), digest(reference.name))
    # The store is set aside for whatever `names_code` accepts, so nothing else may be loaded.
    if not names_code(reference):
        raise InputError(f"{reference!r} should read MODULE:NAME, with a module and not a path.")
    module, _, attribute = reference.partition(":")
    if module == "object":
        raise InputError(
            f"{reference!r} stood for a Python object in the call that was given it. Pass the "
            "object again, or put it in a module and name it as MODULE:NAME."
        )
    if module == "__main__" and not hasattr(sys.modules[module], "__file__"):
        raise InputError(f"{reference!r} is in no file. Pass the object itself, and not its name.")
    directory = os.environ.get(USER_DIRECTORY) or str(Path.cwd())
    _look_in(directory)
    with failing_as(f"{reference!r} could not be loaded from {directory} or an installed module"):
        files = _own_modules(module, Path(directory))
        texts = {name: _text_digest(file) for name, file in files.items()}
        with packages_of(Path(directory), {name.partition(".")[0] for name in [module, *files]}):
            _bring_up_to_date(files, texts)
            value = getattr(importlib.import_module(module), attribute)
            is_code = inspect.isclass(value) or inspect.isfunction(value)
            defined_in = _text_digest(Path(inspect.getfile(value if is_code else type(value))))
    return Plugin(value, digest(texts, defined_in), defined_in)


def _look_in(directory: str) -> None:
    """A module of an earlier working directory must not answer for one of this."""
    for earlier in set(_added_to_path) - {directory}:
        _added_to_path.remove(earlier)
        with suppress(ValueError):
            sys.path.remove(earlier)
    for name, (file, _) in list(_executed.items()):
        here = _file_of(name, Path(directory))
        if here and here != file and _is_loaded(name, file) and name != "__main__":
            del sys.modules[name], _executed[name]
    # Last, so that no file of the user's hides an installed module.
    if directory not in sys.path:
        sys.path.append(directory)
        _added_to_path.append(directory)
    importlib.invalidate_caches()


def _own_modules(module: str, directory: Path) -> dict[str, Path]:
    """The module and what it imports of the user's own, each after the ones that it needs."""
    package = module.partition(".")[0]
    found: dict[str, Path] = {}
    seen: set[str] = set()
    is_ours_too = package in PACKAGES and _file_of(module, directory)
    home = directory if is_ours_too else _home(package) or directory
    is_installed = home.name in ("site-packages", "dist-packages")

    def visit(name: str, file: Path | None = None) -> None:
        top = name.partition(".")[0]
        roots = [home, directory] if top == package or not is_installed else [directory]
        roots = [root for root in roots if root != ROOT or top not in ("fedasr", *PACKAGES)]
        file = file or next(filter(None, (_file_of(name, root) for root in roots)), None)
        if file and name not in seen:
            seen.add(name)
            for imported in _imports(name, file):
                visit(imported)
            found[name] = file

    for name in _with_parents(module):
        visit(name, Path(inspect.getfile(sys.modules[name])) if name == "__main__" else None)
    return found


def _home(package: str) -> Path | None:
    if package == "__main__":
        return Path(inspect.getfile(sys.modules[package])).resolve().parent
    if spec := importlib.util.find_spec(package):
        location = next(iter(spec.submodule_search_locations or ()), spec.origin)
        return Path(location).resolve().parent if location else None
    return None


def _file_of(name: str, root: Path) -> Path | None:
    stem = root.joinpath(*name.split("."))
    candidates = (stem / "__init__.py", Path(f"{stem}.py"))
    return next((path.resolve() for path in candidates if path.is_file()), None)


def _imports(name: str, file: Path) -> Iterator[str]:
    """Every name that could be a module that this one imports, inside functions too."""
    package = name if file.name == "__init__.py" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(file.read_bytes(), file)):
        if isinstance(node, ast.Import):
            yield from (each for alias in node.names for each in _with_parents(alias.name))
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (*_with_parents(base), *(f"{base}.{alias.name}" for alias in node.names))


def _with_parents(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]


def _bring_up_to_date(files: dict[str, Path], texts: dict[str, str]) -> None:
    loaded = [name for name, file in files.items() if _is_loaded(name, file)]
    is_outdated = any(_is_outdated(name, files[name], texts[name]) for name in loaded)
    if is_outdated and "__main__" in files:
        raise RuntimeError("the script was edited after it started, so start it again")
    for name, file in files.items():
        if is_outdated or name not in loaded:
            # Python trusts compiled code if the source has the same size and second.
            with suppress(OSError):
                Path(importlib.util.cache_from_source(file)).unlink()
    for name in loaded if is_outdated else ():
        importlib.reload(sys.modules[name])
    _executed.update({name: (file, texts[name]) for name, file in files.items()})


def _is_loaded(name: str, file: Path) -> bool:
    origin = getattr(sys.modules.get(name), "__file__", None)
    return origin is not None and Path(origin).resolve() == file.resolve()


def _is_outdated(name: str, file: Path, text: str) -> bool:
    if name in _executed and _executed[name][0] == file:
        return _executed[name][1] != text
    # The user imported it at some time since the process started.
    return file.stat().st_ctime > _process_start()


def _process_start() -> float:
    """Returns the time on the clock that stamps files."""
    start = psutil.Process().create_time()
    if sys.platform == "linux":
        # It counts from the boot, whose time psutil knows only in whole seconds.
        start += time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - psutil.boot_time()
        # And it is rounded down to a tick, which is over before Python has read any module.
        start += 1 / os.sysconf("SC_CLK_TCK")
    return start


def _text_digest(file: Path) -> str:
    return digest(file.read_bytes().hex())
