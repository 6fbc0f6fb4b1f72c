"""Attacks, defenses and models that a caller hands over as objects, such as a notebook's.

Options are text, so each object gets a reference that `load_plugin` resolves while the call lasts.
An object's code may read anything in its process. So no digest can stand for it, and no other
process can run it.
"""

import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from typing import Any

from fedasr.errors import InputError

OBJECT = "object"
"""Stands where a reference has its module, as in `object:Drop(share=0.9)`."""
NOTE = (
    "The store cannot know the code of a Python object, and Flower's processes cannot run it. So "
    "this run is in one process, takes nothing from the store, and leaves nothing there."
)

_REFERENCE = re.compile(rf"(^|[+~]){OBJECT}:")
_PLAIN_VALUE = re.compile(r"[\w.-]{1,24}")
_SETTINGS_SHOWN = 3

_lent: dict[str, Any] = {}


class Objects:
    """Those of one call."""

    def __init__(self) -> None:
        self._by_reference: dict[str, Any] = {}

    def __bool__(self) -> bool:
        return bool(self._by_reference)

    def reference(self, value: Any, *, with_settings: bool = True) -> str:
        """Objects that look alike are numbered: what tells them apart may be hidden."""
        name = re.sub(r"\W", "", getattr(value, "__name__", type(value).__name__))
        settings = _settings(value) if with_settings else ""
        references = (f"{OBJECT}:{name}{f'_{n}' if n > 1 else ''}{settings}" for n in count(1))
        taken: Mapping[str, Any] = _lent | self._by_reference
        reference = next(each for each in references if taken.get(each, value) is value)
        self._by_reference[reference] = value
        return reference

    def names(self, values: Any) -> list[str]:
        """For one or a list of texts and objects. `None` stands for nothing."""
        listed = values if isinstance(values, list | tuple) else [values]
        return [v if isinstance(v, str) else self.reference(v) for v in listed if v is not None]

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Meanwhile their references resolve."""
        new = {name: value for name, value in self._by_reference.items() if name not in _lent}
        _lent.update(new)
        try:
            yield
        finally:
            for name in new:
                del _lent[name]


@contextmanager
def named(values: Any) -> Iterator[list[str]]:
    """Their names, for code that loads attacks or defenses once, and keeps nothing in the store."""
    objects = Objects()
    names = objects.names(values)
    with objects.lent():
        yield names


def names_an_object(option: str) -> bool:
    return bool(_REFERENCE.search(option))


def lent_object(reference: str) -> Any:
    if reference not in _lent:
        raise InputError(
            f"{reference!r} stood for a Python object in the call that was given it. Pass the "
            "object again, or put it in a module and name it as MODULE:NAME."
        )
    return _lent[reference]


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
