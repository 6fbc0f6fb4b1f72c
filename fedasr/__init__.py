"""Audit what a curious server can infer about speakers in federated speech recognition.

The names in `__all__` are the public API. They load on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from fedasr.plugins.packages import ROOT, packages_of

if TYPE_CHECKING:
    from attacks.attack import Attack, TensorUpdate
    from attacks.live.adversary import PassiveAdversary
    from experiments.api import audit
    from experiments.contracts.attack_contract import check_attack
    from experiments.contracts.defense_contract import check_defense
    from experiments.contracts.model_contract import check_model
    from experiments.study_api import compare, evaluate, recommend
    from fedasr.defenses.defense import Defense
    from fedasr.defenses.specs import defend_model
    from fedasr.errors import AuditError, InputError
    from fedasr.flower.mod import defense_mod
    from fedasr.flower.secagg import secagg_settings
    from fedasr.flower.secure_aggregation import SecureAggregation
    from fedasr.flower.secure_mod import secure_mod
    from fedasr.models.model import Model
    from fedasr.options.audit import AuditConfig
    from fedasr.results.findings import Result

__version__ = "0.2.0"
__all__ = [
    "Attack",
    "AuditConfig",
    "AuditError",
    "Defense",
    "InputError",
    "Model",
    "PassiveAdversary",
    "Result",
    "SecureAggregation",
    "TensorUpdate",
    "audit",
    "check_attack",
    "check_defense",
    "check_model",
    "compare",
    "defend_model",
    "defense_mod",
    "evaluate",
    "recommend",
    "secagg_settings",
    "secure_mod",
]

_HOMES = {
    "Attack": "attacks.attack",
    "AuditConfig": "fedasr.options.audit",
    "AuditError": "fedasr.errors",
    "Defense": "fedasr.defenses.defense",
    "InputError": "fedasr.errors",
    "Model": "fedasr.models.model",
    "PassiveAdversary": "attacks.live.adversary",
    "Result": "fedasr.results.findings",
    "SecureAggregation": "fedasr.flower.secure_aggregation",
    "TensorUpdate": "attacks.attack",
    "audit": "experiments.api",
    "check_attack": "experiments.contracts.attack_contract",
    "check_defense": "experiments.contracts.defense_contract",
    "check_model": "experiments.contracts.model_contract",
    "compare": "experiments.study_api",
    "defend_model": "fedasr.defenses.specs",
    "defense_mod": "fedasr.flower.mod",
    "evaluate": "experiments.study_api",
    "recommend": "experiments.study_api",
    "secagg_settings": "fedasr.flower.secagg",
    "secure_mod": "fedasr.flower.secure_mod",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fedasr' has no attribute {name!r}")
    with packages_of(ROOT):
        globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return globals()[name]
