"""CSV, TSV and JSON Lines files, as people and spreadsheets save them."""

import csv
import io
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedasr.corpora.values import column_name
from fedasr.errors import InputError, listing

MAX_BYTES = 2**30
_SEPARATORS = ",;\t|"
_HEADER_WITHIN_LINES = 50


@dataclass(frozen=True)
class Row:
    line: int
    cells: dict[str, str]


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_BYTES // 2**20} MiB.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f'{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8 ("CSV UTF-8").'
        ) from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error


def parse_columns(pairs: Sequence[str]) -> dict[str, str]:
    if wrong := [pair for pair in pairs if pair.count("=") != 1]:
        raise InputError(f"Column mapping {wrong[0]!r} should read OURS=YOURS: text=sentence.")
    return dict(pair.split("=") for pair in pairs)


def read_table(
    path: Path,
    required: Sequence[str],
    columns: Mapping[str, str] | None = None,
    *,
    quoted: bool = True,
) -> list[Row]:
    """The rows under the header. `columns` maps our names to the file's."""
    header = _Header(path, required, columns or {})
    text = read_text(path)
    if path.suffix.lower() == ".jsonl":
        return list(_json_rows(text, header))
    return list(_delimited_rows(text, header, csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE))


class _Header:
    def __init__(self, path: Path, required: Sequence[str], columns: Mapping[str, str]) -> None:
        self.path = path
        self._ours = {column_name(theirs): column_name(ours) for ours, theirs in columns.items()}
        self._wanted = [name for name in required if name not in self._ours.values()]
        self._wanted += self._ours

    def lacks(self, cells: Sequence[str]) -> list[str]:
        names = set(map(column_name, cells))
        return [name for name in self._wanted if name not in names]

    def names(self, cells: Sequence[str], line: int) -> list[str]:
        """Our name for each column, or "" for one that is to be ignored."""
        if missing := self.lacks(cells):
            raise InputError(
                f"{self.path}, line {line}: no column {listing(missing)}. It has: "
                f"{listing(filter(None, map(column_name, cells)))}. "
                "Rename them, or map them as in --columns text=sentence."
            )
        replaced = dict.fromkeys(self._ours.values(), "") | self._ours
        names = [replaced.get(name, name) for name in map(column_name, cells)]
        if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
            raise InputError(f"{self.path}, line {line}: two columns are named {repeated[0]!r}.")
        return names


def _delimited_rows(text: str, header: _Header, quoting: int) -> Iterator[Row]:
    lines = io.StringIO(text).readlines() or [""]
    # The header is the line, and the separator the one, that yield the most of our columns.
    candidates = [
        (number, separator, [cell.strip().strip('"') for cell in line.split(separator)])
        for number, line in enumerate(lines[:_HEADER_WITHIN_LINES], start=1)
        for separator in _SEPARATORS
    ]
    start, separator, _ = min(candidates, key=lambda c: (len(header.lacks(c[2])), len(c[2]) < 2))
    reader = csv.reader(
        (line.rstrip(" \n") + "\n" for line in lines[start - 1 :]),
        delimiter=separator,
        quoting=quoting,  # type: ignore[arg-type]
        skipinitialspace=True,
        strict=True,
    )
    line = start
    try:
        titles = next(reader, [])
        names = header.names(titles, start)
        width = len(titles)
        line += reader.line_num
        for cells in reader:
            if any(cell.strip() for cell in cells[width:]):
                raise InputError(
                    f"{header.path}, line {line}: more cells than the header's {width}. "
                    f"Put quotes around a cell that contains {separator!r}."
                )
            if any(cell.strip() for cell in cells) and cells != titles:
                padded = [*cells, *[""] * len(names)]
                yield Row(line, {n: c.strip() for n, c in zip(names, padded, strict=False) if n})
            line = start + reader.line_num
    except csv.Error as error:
        raise InputError(f"{header.path}, line {line}: check its quotes ({error}).") from error


def _json_rows(text: str, header: _Header) -> Iterator[Row]:
    for line, source in enumerate(text.split("\n"), start=1):
        if not source.strip():
            continue
        try:
            entry = json.loads(source)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{header.path}, line {line}: not JSON ({error}).") from error
        if not isinstance(entry, dict):
            raise InputError(f"{header.path}, line {line}: each line must be one JSON object.")
        pairs = zip(header.names(list(entry), line), entry.values(), strict=True)
        yield Row(line, {n: "" if v is None else str(v).strip() for n, v in pairs if n})
