"""From a spec such as `clip:norm=1+topk:fraction=0.01` to defenses."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from fedasr.defense import Defense
from fedasr.defenses.clipping import Clip
from fedasr.defenses.compression import Quantize, TopK
from fedasr.defenses.options import BuiltIn
from fedasr.defenses.partial import Freeze, Lora
from fedasr.defenses.perturbation import Perturb
from fedasr.defenses.privacy import DistributedDp, LocalDp
from fedasr.defenses.stack import Part, Stack
from fedasr.errors import InputError, Problems, first_line, listing
from fedasr.plugins import load_plugin, source_digest

NONE = "none"
BUILT_IN: dict[str, type[BuiltIn]] = {
    "clip": Clip,
    "local-dp": LocalDp,
    "distributed-dp": DistributedDp,
    "topk": TopK,
    "quantize": Quantize,
    "freeze": Freeze,
    "lora": Lora,
    "perturb": Perturb,
}


def parse_defenses(spec: str, *, updates: int | None = None, cohort: int | None = None) -> Stack:
    """A simulation knows how many `updates` a speaker sends, and the size of a `cohort`."""
    problems, parts = Problems(), []
    for source in split_spec(spec):
        with problems.gather():
            parts.append(_part(source, updates, cohort))
    problems.raise_any()
    return Stack(tuple(parts))


def split_spec(spec: str) -> list[str]:
    """At each plus sign, other than the one in a number such as 1e+3."""
    parts = (part.strip() for part in re.split(r"\+(?!\d)", spec))
    return [part for part in parts if part.lower() not in ("", NONE)]


def parse_options(text: str) -> dict[str, str]:
    options: dict[str, str] = {}
    for pair in filter(str.strip, text.split(",")):
        key, equals, value = (piece.strip() for piece in pair.partition("="))
        key = key.lower().replace("-", "_")
        if not equals or key in options:
            raise InputError(
                f"Defense options {text!r} should read key=value,key=value, each once."
            )
        options[key] = value
    return options


def _part(source: str, updates: int | None, cohort: int | None) -> Part:
    head, _, rest = (piece.strip() for piece in source.partition(":"))
    if (name := head.lower().replace("_", "-")) in BUILT_IN:
        return _built_in(name, parse_options(rest), updates, cohort)
    attribute, _, options = rest.partition(":")
    if not attribute.isidentifier():
        raise InputError(
            f"Unknown defense {head!r}. Choose from: {listing(BUILT_IN)}, or MODULE:CLASS for your "
            "own. For secure aggregation, give an audit --cohort."
        )
    factory = load_plugin(f"{head}:{attribute}")
    if not (isinstance(factory, type) and issubclass(factory, Defense)):
        raise InputError(f"Defense {source!r} must be a subclass of fedasr.Defense.")
    try:
        defense = factory(**{key: _typed(value) for key, value in parse_options(options).items()})
        return Part(source, defense, source_digest(factory))
    except Exception as error:
        raise InputError(f"Defense {source!r} could not be built: {first_line(error)}") from error


def _built_in(
    name: str, options: Mapping[str, str], updates: int | None, cohort: int | None
) -> Part:
    kind = BUILT_IN[name]
    known = {"updates": updates, "cohort": cohort}
    facts = {key: value for key, value in known.items() if value and key in kind.model_fields}
    try:
        defense = kind.model_validate({**facts, **options})
    except ValidationError as error:
        keys = listing(key.replace("_", "-") for key in kind.model_fields)
        faults = (f"{fault['loc'][0]}: {fault['msg']}" for fault in error.errors())
        raise InputError(f"Defense {name}: {'; '.join(faults)}. Its keys are: {keys}.") from None
    # Either would make the stated epsilon untrue.
    if isinstance(defense, LocalDp) and updates and defense.updates < updates:
        raise InputError(f"Defense {name}: a speaker sends up to {updates} updates here.")
    if isinstance(defense, DistributedDp) and cohort and defense.cohort > cohort:
        raise InputError(f"Defense {name}: its noise needs --cohort {defense.cohort} or more.")
    settings = ",".join(f"{k}={v}" for k, v in defense.model_dump(exclude_none=True).items())
    return Part(f"{name}:{settings}", defense)


def _typed(value: str) -> Any:
    with suppress(ValueError):
        return json.loads(value)
    return value
