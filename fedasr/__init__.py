"""Audit what a server can infer about speakers in federated speech recognition.

The names in `__all__` are the public API. They load on first use.
"""

import ast
import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedasr.plugins import ROOT, packages_of
from fedasr.version import VERSION

if TYPE_CHECKING:
    from attacks.featurizer import Attack as Attack
    from attacks.featurizer import TensorUpdate as TensorUpdate
    from attacks.live.adversary import PassiveAdversary as PassiveAdversary
    from attacks.servers.server import Server as Server
    from experiments.api import audit as audit
    from experiments.api import compare as compare
    from experiments.api import evaluate as evaluate
    from experiments.api import recommend as recommend
    from experiments.api import train as train
    from experiments.contracts.model import check_model as check_model
    from experiments.contracts.plugins import check_attack as check_attack
    from experiments.contracts.plugins import check_defense as check_defense
    from experiments.contracts.plugins import check_server as check_server
    from fedasr.defenses.defense import Defense as Defense
    from fedasr.defenses.guard import Guard as Guard
    from fedasr.defenses.own_app import defend_model as defend_model
    from fedasr.errors import AuditError as AuditError
    from fedasr.errors import InputError as InputError
    from fedasr.flower.mod import defense_mod as defense_mod
    from fedasr.flower.mod import secure_mod as secure_mod
    from fedasr.flower.round_robin import RoundRobinFedAvg as RoundRobinFedAvg
    from fedasr.flower.secure_aggregation import SecureAggregation as SecureAggregation
    from fedasr.models.model import Model as Model
    from fedasr.options.audit import AuditConfig as AuditConfig
    from fedasr.results.kinds import Result as Result
    from server.captures.stored import StoredCapture as Capture  # noqa: F401

__version__ = VERSION
# The imports above never run. They say where each public name is, to us and to type checkers.
(_block,) = (s for s in ast.parse(Path(__file__).read_bytes()).body if isinstance(s, ast.If))
_HOMES = {
    str(line.names[0].asname): f"{line.module}:{line.names[0].name}"
    for line in _block.body
    if isinstance(line, ast.ImportFrom)
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fedasr' has no attribute {name!r}")
    with packages_of(ROOT):
        globals()[name] = pkgutil.resolve_name(_HOMES[name])
    return globals()[name]
