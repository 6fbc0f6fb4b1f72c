"""Audit what a server can infer about speakers in federated speech recognition.

The names in `__all__` are the public API. They load on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from fedasr.plugins.packages import ROOT, packages_of
from fedasr.version import VERSION

if TYPE_CHECKING:
    from attacks.attack import Attack as Attack
    from attacks.attack import TensorUpdate as TensorUpdate
    from attacks.live.adversary import PassiveAdversary as PassiveAdversary
    from attacks.servers.server import Server as Server
    from experiments.api import audit as audit
    from experiments.api import compare as compare
    from experiments.api import evaluate as evaluate
    from experiments.api import recommend as recommend
    from experiments.api import train as train
    from experiments.contracts.attack_contract import check_attack as check_attack
    from experiments.contracts.defense_contract import check_defense as check_defense
    from experiments.contracts.model_contract import check_model as check_model
    from experiments.contracts.server_contract import check_server as check_server
    from fedasr.defenses.defense import Defense as Defense
    from fedasr.defenses.guard import Guard as Guard
    from fedasr.defenses.specs import defend_model as defend_model
    from fedasr.errors import AuditError as AuditError
    from fedasr.errors import InputError as InputError
    from fedasr.flower.mod import defense_mod as defense_mod
    from fedasr.flower.secagg import secagg_settings as secagg_settings
    from fedasr.flower.secure_aggregation import SecureAggregation as SecureAggregation
    from fedasr.flower.secure_mod import secure_mod as secure_mod
    from fedasr.models.model import Model as Model
    from fedasr.options.audit import AuditConfig as AuditConfig
    from fedasr.results.kinds import Result as Result

__version__ = VERSION

_NAMES = {
    "attacks.attack": ["Attack", "TensorUpdate"],
    "attacks.live.adversary": ["PassiveAdversary"],
    "attacks.servers.server": ["Server"],
    "experiments.api": ["audit", "compare", "evaluate", "recommend", "train"],
    "experiments.contracts.attack_contract": ["check_attack"],
    "experiments.contracts.defense_contract": ["check_defense"],
    "experiments.contracts.model_contract": ["check_model"],
    "experiments.contracts.server_contract": ["check_server"],
    "fedasr.defenses.defense": ["Defense"],
    "fedasr.defenses.guard": ["Guard"],
    "fedasr.defenses.specs": ["defend_model"],
    "fedasr.errors": ["AuditError", "InputError"],
    "fedasr.flower.mod": ["defense_mod"],
    "fedasr.flower.secagg": ["secagg_settings"],
    "fedasr.flower.secure_aggregation": ["SecureAggregation"],
    "fedasr.flower.secure_mod": ["secure_mod"],
    "fedasr.models.model": ["Model"],
    "fedasr.options.audit": ["AuditConfig"],
    "fedasr.results.kinds": ["Result"],
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fedasr' has no attribute {name!r}")
    with packages_of(ROOT):
        globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return globals()[name]
