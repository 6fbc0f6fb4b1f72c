"""Attacks, defenses, models and servers that a caller hands over as objects, as in a notebook."""

import inspect
import re
from itertools import count
from pathlib import Path
from typing import Any

_PLAIN_VALUE = re.compile(r"[\w.-]{1,24}")
_SETTINGS_SHOWN = 3


class Given:
    """An object, with the name that tables show for it, such as `object:Drop(share=0.9)`."""

    def __init__(self, name: str, value: Any) -> None:
        self.name, self.value = name, value

    def __str__(self) -> str:
        return self.name


Choice = str | Given
"""A name or an object."""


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


def _settings(value: Any) -> str:
    """For the reader of a table: a few of an instance's numbers and words."""
    if inspect.isclass(value) or inspect.isroutine(value):
        return ""
    shown = [
        f"{key}={setting}"
        for key, setting in getattr(value, "__dict__", {}).items()
        if isinstance(setting, int | float | str)
        and not key.startswith("_")
        and _PLAIN_VALUE.fullmatch(f"{setting}")
    ]
    return f"({' '.join(shown[:_SETTINGS_SHOWN])})" if shown else ""


def names_code(name: Choice) -> bool:
    """Returns whether this is an object or a MODULE:NAME, which are all that can be loaded."""
    return ":" in str(name) and not Path(str(name)).is_absolute()
