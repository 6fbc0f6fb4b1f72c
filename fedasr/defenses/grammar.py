"""How a spec is written: `name:key=value,key=value`, and `+` between its stages."""

import re
from typing import Any

from fedasr.errors import InputError
from fedasr.plugins.objects import Choice, choices

NONE = "none"


def split_spec(spec: Any) -> list[Choice]:
    """Text is split at each plus sign, other than the one in a number such as 1e+3."""
    parts: list[Choice] = []
    for each in choices(spec):
        parts += map(str.strip, re.split(r"\+(?!\d)", each)) if isinstance(each, str) else [each]
    return [part for part in parts if str(part).lower() not in ("", NONE)]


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


def stage_name(source: Choice) -> str:
    return str(source).partition(":")[0].strip().lower().replace("_", "-")
