"""How much a file may unpack to. A small one can stand for gigabytes."""

from pathlib import Path

from fedasr.errors import InputError

MAX_BYTES = 2**30
"""Of a table's text."""
# Tables of real speech shrink to a thirtieth at best.
_ALWAYS_ALLOWED, _MOST_GROWTH = 32 * 2**20, 100


class Allowance:
    def __init__(self, path: Path, most: float = MAX_BYTES) -> None:
        self._path, self._taken = path, 0
        self._limit = min(most, max(_ALWAYS_ALLOWED, _MOST_GROWTH * path.stat().st_size))

    def take(self, size: int) -> None:
        self._taken += size
        if self._taken > self._limit:
            raise InputError(
                f"{self._path} holds over the limit of {self._limit / 2**20:,.0f} MiB, once it is "
                "unpacked. Save the rows that you need, without compression."
            )
