"""Importing our top-level packages beside a user's own `server.py` or `clients.py`."""

import importlib
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

PACKAGES = ("attacks", "clients", "experiments", "server")
ROOT = Path(__file__).parent.parent
_ours: dict[str, ModuleType] = {}


def import_own(module: str) -> ModuleType:
    """Where a name is the user's, ours takes it only while this import runs.

    So the public API must not import from these packages inside functions.
    """
    contested = [name for name in PACKAGES if _is_users(name)]
    if not contested:
        return importlib.import_module(module)
    theirs = _take_out(contested)
    sys.modules.update(_ours)
    sys.path.insert(0, str(ROOT))
    try:
        return importlib.import_module(module)
    finally:
        sys.path.remove(str(ROOT))
        _ours.update(_take_out(contested))
        sys.modules.update(theirs)


def _is_users(name: str) -> bool:
    spec = sys.modules[name].__spec__ if name in sys.modules else PathFinder.find_spec(name)
    if spec is None:
        return name in sys.modules
    return Path(spec.origin or "").resolve() != (ROOT / name / "__init__.py").resolve()


def _take_out(packages: list[str]) -> dict[str, ModuleType]:
    # A copy, as Flower starts Ray on another thread, which imports meanwhile.
    names = [name for name in sys.modules.copy() if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names}
