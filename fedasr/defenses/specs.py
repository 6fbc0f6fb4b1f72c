"""From a spec such as `clip:norm=1+topk:fraction=0.01` to a channel."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from fedasr.defenses.built_in import BuiltIn, Guarding, Quantize, TopK
from fedasr.defenses.channel import MUTED, Channel, Stage
from fedasr.defenses.defense import Defense
from fedasr.defenses.grammar import Step, parse_spec
from fedasr.defenses.in_training import Biases, Freeze, Lora, Perturb
from fedasr.defenses.privacy import Clip, DistributedDp, LocalDp, Summing
from fedasr.defenses.subspace import Subspace
from fedasr.errors import InputError, Problems, first_line, listing
from fedasr.models.layout import Layout
from fedasr.plugins.loading import load_plugin

BUILT_IN: dict[str, type[BuiltIn]] = {
    "clip": Clip,
    "local-dp": LocalDp,
    "distributed-dp": DistributedDp,
    "secure-agg": Summing,
    "topk": TopK,
    "quantize": Quantize,
    "freeze": Freeze,
    "biases": Biases,
    "lora": Lora,
    "subspace": Subspace,
    "perturb": Perturb,
    "guard": Guarding,
}


def parse_channel(
    spec: Any,
    *,
    cohort: int | None = None,
    updates: int | None = None,
    layout: Layout | None = None,
) -> Channel:
    """Builds the defenses of a spec, which is anything that `parse_spec` takes.

    A simulation knows the `cohort`, and how many `updates` a speaker sends. A client alone knows
    neither, and takes the spec's word for them.
    """
    problems, stages = Problems(), []
    # Secure aggregation first, wherever it is written: the noise of the others depends on it.
    for step in sorted(parse_spec(spec).steps, key=lambda step: step.name != "secure-agg"):
        with problems.gather():
            stage = _stage(step, updates, cohort, layout)
            if not isinstance(stage.defense, Summing):
                stages.append(stage)
            elif cohort in (None, 1, stage.defense.cohort):
                cohort = stage.defense.cohort
            else:
                problems.add(f"{stage.spec} contradicts the cohort of {cohort}. Give one of them.")
    problems.raise_any()
    return _channel(stages, cohort or 1)


def defend_model(network: Any, spec: str | Defense | type[Defense], *, seed: int = 0) -> None:
    """Apply the defenses that choose what is trained, such as `freeze` or `lora`, in place.

    Call it alike on the server and on each client, and send only the parameters that then require
    a gradient.

    Args:
        network: A freshly loaded torch module.
        spec: Such as `"lora:rank=4"`.
        seed: Fixes the tensors that are added.
    """
    channel = parse_channel(spec)
    other = [stage.spec for stage in channel.stages if not stage.acts_on("model")]
    if channel.guard:
        other.append("guard")
    if other:
        raise InputError(f"{listing(other)} does not act on a model. Give it to defense_mod.")
    channel.alter_model(network, seed)


def restore_channel(spec: str, layout: Layout) -> Channel:
    """Builds a channel from its own `spec`, which is what a simulated client is sent."""
    stages = []
    for text in map(str, parse_spec(spec).steps):
        stage = _stage(Step(text.removeprefix(MUTED)), None, None, layout)
        stages.append(replace(stage, muted=text.startswith(MUTED)))
    return _channel(stages, 1)


def cohort_in_rounds(spec: Any, per_round: int) -> int:
    """Returns the size of a training's secure sums. Distributed DP sums the round by default."""
    spec = parse_spec(spec)
    summed = spec.find("secure-agg")
    cohort = parse_channel(summed.written).cohort if summed else 1
    if spec.find("distributed-dp"):
        return cohort if cohort > 1 else max(per_round, spec.noise_cohort)
    if cohort > per_round:
        raise InputError(f"That defense needs --per-round {cohort} or more.")
    return cohort


def with_sums_of(channel: Channel, cohort: int) -> Channel:
    """Each sum has the same noise, and so the same guarantee, but fewer speakers to hide among."""

    def smaller(stage: Stage) -> Stage:
        if not isinstance(shared := stage.defense, DistributedDp):
            return stage
        return stage_of(shared.model_copy(update={"cohort": min(cohort, shared.cohort)}))

    return replace(channel, stages=tuple(map(smaller, channel.stages)), cohort=cohort)


def _channel(stages: list[Stage], cohort: int) -> Channel:
    guards = [stage.defense for stage in stages if isinstance(stage.defense, Guarding)]
    if len(guards) > 1:
        raise InputError("A device has one guard. Give it once.")
    rest = tuple(stage for stage in stages if not isinstance(stage.defense, Guarding))
    return Channel(rest, cohort, *guards)


def _stage(step: Step, updates: int | None, cohort: int | None, layout: Layout | None) -> Stage:
    if step.name in BUILT_IN and not step.code:
        return _built_in(step, updates, cohort, layout)
    if step.name in BUILT_IN:
        raise InputError(f"The options of {str(step)!r} should read key=value,key=value.")
    if not step.code:
        raise InputError(
            f"Unknown defense {step.name!r}. Choose from: {listing(BUILT_IN)}, or MODULE:CLASS for "
            "your own."
        )
    plugin, spec = load_plugin(step.code), str(step)
    if isinstance(plugin.value, Defense) and not step.options:
        return Stage(spec, plugin.value, plugin.source)
    if not (isinstance(plugin.value, type) and issubclass(plugin.value, Defense)):
        raise InputError(f"Defense {spec!r} must be a subclass of fedasr.Defense.")
    try:
        defense = plugin.value(**{key: _typed(value) for key, value in step.options.items()})
    except Exception as error:
        raise InputError(f"Defense {spec!r} could not be built: {first_line(error)}") from error
    return Stage(spec, defense, plugin.source)


def _built_in(step: Step, updates: int | None, cohort: int | None, layout: Layout | None) -> Stage:
    name, kind = step.name, BUILT_IN[step.name]
    known = {"updates": updates, "cohort": cohort}
    facts = {key: value for key, value in known.items() if value and key in kind.model_fields}
    try:
        defense = kind.model_validate({**facts, **step.options}, context=layout)
    except ValidationError as error:
        keys = listing(key.replace("_", "-") for key in kind.model_fields)
        faults = (f"{fault['loc'][0]}: {fault['msg']}" for fault in error.errors())
        raise InputError(f"Defense {name}: {'; '.join(faults)}. Its keys are: {keys}.") from None
    # Either would make the stated epsilon untrue.
    if isinstance(defense, LocalDp) and updates and defense.updates < updates:
        raise InputError(f"Defense {name}: a speaker sends up to {updates} updates here.")
    if isinstance(defense, DistributedDp) and cohort and defense.cohort > cohort:
        raise InputError(f"Defense {name}: its noise needs --cohort {defense.cohort} or more.")
    return stage_of(defense)


def stage_of(defense: BuiltIn) -> Stage:
    name = next(name for name, kind in BUILT_IN.items() if kind is type(defense))
    return Stage(defense.spelled(name), defense)


def _typed(value: str) -> Any:
    with suppress(ValueError):
        return json.loads(value)
    return value
