"""Lists as one line of text, which is all that a flag or Flower's run config can hold."""

import re
from collections.abc import Iterable
from typing import Any

_ITEM = re.compile(r'\s*"((?:[^"]|"")*)"\s*(?=,|\Z)|((?:\([^()]*\)|[^,])+)')


def split_commas(value: Any) -> Any:
    """From "a,b" or a list. A comma in parentheses, or in an item in double quotes, is text."""
    parts = [value] if isinstance(value, int | float) else value
    if isinstance(value, str):
        parts = [plain or quoted.replace('""', '"') for quoted, plain in _ITEM.findall(value)]
    if isinstance(parts, list | tuple):
        return tuple(dict.fromkeys(filter(None, (str(part).strip() for part in parts))))
    return value


def join_commas(items: Iterable[object]) -> str:
    return ",".join(quoted(str(item)) for item in items)


def quoted(item: str) -> str:
    """Returns an item as it has to be written in a list."""
    return '"{}"'.format(item.replace('"', '""')) if re.search(r'[,("]', item) else item
