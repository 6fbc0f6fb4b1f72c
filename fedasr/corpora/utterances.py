"""What every corpus is read into."""

import zlib
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

from fedasr.corpora.values import checked_row
from fedasr.errors import Skipped, UnusableUtterance, failing_as
from fedasr.skips import Skips
from fedasr.storage.digests import digest

AUDIO_SUFFIXES = (
    *(".wav", ".flac", ".ogg", ".mp3", ".m4a", ".webm", ".opus", ".aac", ".amr", ".sph"),
    *(".aiff", ".aif", ".caf", ".3gp", ".wma"),
)
decoding = partial(failing_as, "not readable as audio", fault=UnusableUtterance)


@dataclass(frozen=True)
class Utterance:
    path: Path
    text: str
    speaker: str
    attributes: Mapping[str, str] = field(default_factory=dict, hash=False)
    start: float = 0.0
    end: float | None = None
    """Seconds into the recording; `None` is its end."""
    channel: int | None = None
    """Counted from 0; `None` is their mean."""
    entry: int | None = None
    """Where a file holds many recordings: a Kaldi archive's byte, or a table's row in `column`."""
    column: str = ""
    may_be_whole: bool = False
    """Tables round their times, and keep them for clips that are already cut out. So a recording
    that is as long as the slice is the slice."""

    @property
    def name(self) -> str:
        parts = [] if self.entry is None else [f"entry {self.entry}"]
        if self.start:
            parts.append(f"from {self.start:.2f} s")
        if self.channel is not None:
            parts.append(f"channel {self.channel}")
        return f"{self.path} ({', '.join(parts)})" if parts else str(self.path)

    @property
    def handle(self) -> str:
        """A name that is fit to send: file names and speaker ids often spell out a label."""
        place = digest(self.speaker, self.name, self.start, self.end, self.text)
        return f"{bucket(self.speaker, self.path.name):04x}{place[:28]}"


def bucket(speaker: str, file_name: str) -> int:
    """The start of a handle. It is cheap enough to work out for every row of a large table."""
    return zlib.crc32(f"{speaker}/{file_name}".encode(errors="surrogatepass")) & 0xFFFF


@dataclass(frozen=True, slots=True)
class Group:
    speaker: str
    attributes: Mapping[str, str]
    rows: Sequence[int]


class Utterances(Sequence[Utterance]):
    """This sequence builds each utterance only when asked, as a million would take a gigabyte.

    Filtering, labeling and counting need only the `groups`.
    """

    def __init__(
        self, groups: Sequence[Group], build: Callable[[int], Utterance], buckets: Sequence[int]
    ) -> None:
        """`build` and `buckets` both go by row."""
        self.groups, self._build, self._buckets = groups, build, buckets

    @classmethod
    def of(cls, utterances: Iterable[Utterance]) -> "Utterances":
        if isinstance(utterances, Utterances):
            return utterances
        listed, rows = list(utterances), defaultdict(list)
        for row, utterance in enumerate(listed):
            rows[utterance.speaker, tuple(utterance.attributes.items())].append(row)
        groups = [Group(speaker, dict(pairs), some) for (speaker, pairs), some in rows.items()]
        return cls(groups, listed.__getitem__, [bucket(u.speaker, u.path.name) for u in listed])

    @classmethod
    def joined(cls, parts: Sequence["Utterances"]) -> "Utterances":
        firsts = list(accumulate((len(part._buckets) for part in parts), initial=0))
        groups = [
            replace(group, rows=array("I", (first + row for row in group.rows)))
            for first, part in zip(firsts, parts, strict=False)
            for group in part.groups
        ]

        def build(row: int) -> Utterance:
            number = bisect_right(firsts, row) - 1
            return parts[number]._build(row - firsts[number])

        return cls(groups, build, array("H", chain.from_iterable(p._buckets for p in parts)))

    def only(self, groups: Sequence[Group]) -> "Utterances":
        return Utterances(groups, self._build, self._buckets)

    def by_speaker(self) -> dict[str, "Utterances"]:
        groups = defaultdict(list)
        for group in self.groups:
            groups[group.speaker].append(group)
        return {speaker: self.only(own) for speaker, own in groups.items()}

    def find(self, handle: str) -> Utterance | None:
        candidates = map(self._build, self._by_bucket.get(handle[:4], ()))
        return next((utterance for utterance in candidates if utterance.handle == handle), None)

    @property
    def columns(self) -> list[str]:
        """Returns the name of each attribute that any utterance has."""
        return sorted({name for group in self.groups for name in group.attributes})

    @cached_property
    def _by_bucket(self) -> Mapping[str, Sequence[int]]:
        rows: dict[int, array[int]] = defaultdict(lambda: array("I"))
        for row in self._rows:
            rows[self._buckets[row]].append(row)
        return {f"{number:04x}": some for number, some in rows.items()}

    @cached_property
    def _rows(self) -> Sequence[int]:
        if len(self) == len(self._buckets):
            return range(len(self))
        return array("I", sorted(row for group in self.groups for row in group.rows))

    def __len__(self) -> int:
        return sum(len(group.rows) for group in self.groups)

    def __iter__(self) -> Iterator[Utterance]:
        return map(self._build, self._rows)

    def __getitem__(self, index: int | slice) -> Any:
        rows = self._rows[index]
        return self._build(rows) if isinstance(rows, int) else list(map(self._build, rows))


@dataclass(frozen=True)
class Corpus:
    utterances: Utterances
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    synthetic: bool = False
    ids_are_people: bool = False
    utterances_as_speakers: int = 0
    """So many have their own id as their speaker, as Kaldi advises where that is not known."""

    @classmethod
    def of(cls, found: Iterable[Utterance], skipped: Iterable[Skipped], **facts: Any) -> "Corpus":
        """Checks each utterance, as the reader of a table does for its rows."""
        usable, skips = [], Skips(skipped)
        for utterance in found:
            with skips.catching(utterance.name):
                text, speaker = checked_row(utterance.text, utterance.speaker)
                usable.append(replace(utterance, text=text, speaker=speaker))
        return cls(Utterances.of(usable), list(skips), **facts)
