"""What was left out, as counts by cause with examples. A corpus can leave out a million rows."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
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


@dataclass(frozen=True)
class Cause:
    reason: str
    count: int
    examples: list[Skipped]


def total(skipped: Iterable[Skipped]) -> int:
    return sum(skip.count for skip in skipped)


def by_cause(skipped: Iterable[Skipped], examples: int = 3) -> list[Cause]:
    kinds = defaultdict(list)
    for skip in skipped:
        kinds[_kind(skip.reason)].append(skip)
    causes = []
    for kind, alike in kinds.items():
        reasons = {skip.reason for skip in alike}
        reason = kind if len(reasons) > 1 else reasons.pop()
        causes.append(Cause(reason, total(alike), alike[:examples]))
    return sorted(causes, key=lambda cause: -cause.count)


def described(skipped: Iterable[Skipped]) -> Iterator[str]:
    """Yields a sentence for each cause."""
    for cause in by_cause(skipped):
        first = cause.examples[0]
        yield f"{cause.count:,} skipped, such as {first.path}: {first.reason}."


@lru_cache(maxsize=256)
def _kind(reason: str) -> str:
    """A reason without its particulars: numbers, quotations, files, and what follows a colon."""
    general = re.sub(r"^(the same audio as) .*", r"\1 another", reason.partition(": ")[0])
    return re.sub(r"\d+(?:[.,]\d+)*", "N", re.sub(r"(?<!\w)'[^']*'", "...", general))
