"""What every reader of tables needs: which column is which, and how much a file may unpack to."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedasr.corpora.values import column_name
from fedasr.errors import InputError, listing

WITHIN_LINES = 50
"""A title may stand above the header."""

# As NeMo, Hugging Face, Common Voice, SpeechBrain and DeepSpeech name them. The first one wins.
_USUAL_NAMES = {
    "path": (
        *("audio_filepath", "file_name", "audio", "audio_path", "audio_file", "file_path"),
        *("filepath", "filename", "file", "wav", "wav_path", "wav_filename"),
        *(f"{word}_file_name" for word in ("audio", "speech", "wav", "recording", "input")),
    ),
    "text": (
        *("sentence", "transcription", "transcript", "normalized_text", "text_normalized"),
        *("raw_transcription", "raw_text", "wrd"),
    ),
    "speaker": ("speaker_id", "client_id", "spk_id", "spk", "speaker_name", "speakerid"),
}
MAX_BYTES = 2**30
"""Of a table's text."""
# Tables of real speech shrink to a thirtieth at best.
_ALWAYS_ALLOWED, _MOST_GROWTH = 32 * 2**20, 100


@dataclass(frozen=True, slots=True)
class Record:
    line: int
    names: tuple[str, ...]
    """Our name for each cell, or "" for one that is to be ignored."""
    cells: Sequence[str]
    audio_column: str = ""
    """Where the table holds the recordings themselves, this is its name for their column."""


def parse_columns(pairs: Sequence[str]) -> dict[str, str]:
    if wrong := [pair for pair in pairs if pair.count("=") != 1]:
        raise InputError(f"Column mapping {wrong[0]!r} should read OURS=YOURS: text=sentence.")
    return dict(pair.split("=") for pair in pairs)


class Header:
    """`columns` maps our names to a table's titles. Mapped to nothing, ours is not read at all."""

    def __init__(self, path: Path, required: Sequence[str], columns: Mapping[str, str]) -> None:
        self.path, self.required = path, required
        self.columns = {column_name(ours): column_name(theirs) for ours, theirs in columns.items()}

    def lacks(self, titles: Sequence[str]) -> list[str]:
        present = set(map(column_name, titles))
        found = present - self.columns.keys() | {*self._ours(present).values()}
        lacking = [theirs for theirs in self.columns.values() if theirs and theirs not in present]
        return [n for n in self.required if n not in found and not self.columns.get(n)] + lacking

    def misfit(self, titles: Sequence[str]) -> tuple[int, bool]:
        """A header has the most of our columns. A line with a single cell is a title."""
        return len(self.lacks(titles)), sum(map(bool, titles)) < 2

    def names(self, titles: Sequence[str], line: int) -> tuple[str, ...]:
        theirs = [column_name(title) for title in titles]
        if missing := self.lacks(titles):
            raise InputError(
                f"{self.path}, line {line}: no column {listing(missing)}. It has: "
                f"{listing(filter(None, theirs))}. "
                "Rename them, or map them as in --columns text=sentence."
            )
        replaced = dict.fromkeys(self.columns, "") | self._ours(set(theirs))
        names = tuple(replaced.get(name, name) for name in theirs)
        if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
            raise InputError(f"{self.path}, line {line}: two columns are named {repeated[0]!r}.")
        return names

    def _ours(self, present: set[str]) -> dict[str, str]:
        """Maps the table's names to ours."""
        renamed = {theirs: ours for ours, theirs in self.columns.items() if theirs}
        for ours in self.required:
            usual = (n for n in _USUAL_NAMES.get(ours, ()) if n in present and n not in renamed)
            if ours not in present and ours not in self.columns and (theirs := next(usual, None)):
                renamed[theirs] = ours
        return renamed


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
