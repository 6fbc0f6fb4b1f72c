"""What was left out, as counts by cause with examples. A corpus can leave out a million rows."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from itertools import islice

from fedasr.errors import Skipped, UnusableUtterance

MOST_LISTED = 100
"""For each cause and class."""


class Skips:
    """This lists the first skips of each cause and class. The last listed counts the rest too."""

    def __init__(self, skipped: Iterable[Skipped] = ()) -> None:
        self._listed: list[Skipped] = []
        self._counts: list[int] = []
        self._places: dict[tuple[str, str | None], list[int]] = defaultdict(list)
        for skip in skipped:
            self.add(skip.path, skip.reason, skip.label, skip.count)

    def add(self, path: object, reason: str, label: str | None = None, count: int = 1) -> None:
        places = self._places[_kind(reason), label]
        if len(places) < MOST_LISTED:
            places.append(len(self._listed))
            self._listed.append(Skipped(str(path), reason, label))
            self._counts.append(0)
        self._counts[places[-1]] += count

    @contextmanager
    def catching(self, path: object, label: str | None = None) -> Iterator[None]:
        try:
            yield
        except UnusableUtterance as error:
            self.add(path, str(error), label)

    def add_all(self, reason: str, count: int, paths: Iterable[str]) -> None:
        """Of no class. Takes only as many of the paths as it lists."""
        room = MOST_LISTED - len(self._places[_kind(reason), None])
        for path in islice(paths, room):
            self.add(path, reason)
        if count > room:
            self.add("", reason, count=count - room)

    def __iter__(self) -> Iterator[Skipped]:
        return (replace(s, count=n) for s, n in zip(self._listed, self._counts, strict=True))


def total(skipped: Iterable[Skipped]) -> int:
    return sum(skip.count for skip in skipped)


def by_cause(skipped: Iterable[Skipped]) -> dict[str, list[Skipped]]:
    """The most common comes first. A cause keeps its particulars if all its skips share them."""
    kinds = defaultdict(list)
    for skip in skipped:
        kinds[_kind(skip.reason)].append(skip)
    ranked = sorted(kinds.items(), key=lambda item: -total(item[1]))
    return {k if len({s.reason for s in own}) > 1 else own[0].reason: own for k, own in ranked}


def described(skipped: Iterable[Skipped]) -> Iterator[str]:
    """Yields a sentence for each cause."""
    for alike in by_cause(skipped).values():
        yield f"{total(alike):,} skipped, such as {alike[0].path}: {alike[0].reason}."


@lru_cache(maxsize=256)
def _kind(reason: str) -> str:
    """A reason without its particulars: numbers, quotations, files, and what follows a colon."""
    general = re.sub(r"^(the same audio as) .*", r"\1 another", reason.partition(": ")[0])
    return re.sub(r"\d+(?:[.,]\d+)*", "N", re.sub(r"(?<!\w)'[^']*'", "...", general))
