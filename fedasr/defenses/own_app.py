"""A spec in a user's own app, where a mod defends the update and their code trains the model."""

from typing import Any

from fedasr.defenses.defense import Defense
from fedasr.defenses.specs import Defenses, parse_defenses
from fedasr.errors import InputError, listing

DeviceSpec = str | Defense | type[Defense]


def device_defenses(spec: DeviceSpec, *, needs_noise: bool = True) -> Defenses:
    defenses = parse_defenses(spec)
    if defenses.guard:
        raise InputError("A guard needs the shipped weights. Give the mod guard=fedasr.Guard(...).")
    if not defenses.stages:
        raise InputError("The spec names no defense, so the update would leave as it is.")
    if inside := defenses.on("audio", "model").spec:
        raise InputError(f"A mod sees only the finished update. {inside} belongs in your training.")
    if needs_noise and not defenses.privacy:
        raise InputError(f"{defenses.spec} has no local-dp or distributed-dp. Add one.")
    if void := defenses.proof().void:
        raise InputError(*void)
    return defenses


def defend_model(network: Any, spec: DeviceSpec, *, seed: int = 0) -> None:
    """Apply the defenses that choose what is trained, such as `freeze` or `lora`, in place.

    Call it alike on the server and on each client, and send only the parameters that then require
    a gradient.

    Args:
        network: A freshly loaded torch module.
        spec: Such as `"lora:rank=4"`.
        seed: Fixes the tensors that are added.
    """
    defenses = parse_defenses(spec)
    other = [stage.spec for stage in defenses.stages if not stage.acts_on("model")]
    if defenses.guard:
        other.append("guard")
    if other:
        raise InputError(f"{listing(other)} does not act on a model. Give it to defense_mod.")
    defenses.alter_model(network, seed)
