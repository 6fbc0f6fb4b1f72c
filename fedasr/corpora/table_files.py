"""The rows of a table, whatever its file format."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from fedasr.corpora.delimited import delimited_records
from fedasr.corpora.headers import Allowance, Header, Record
from fedasr.errors import InputError


@dataclass(frozen=True)
class Row:
    line: int
    cells: dict[str, str]


def read_text(path: Path) -> str:
    with _as_text(path):
        return path.read_text(encoding="utf-8-sig")


def read_table(
    path: Path, required: Sequence[str], columns: Mapping[str, str] | None = None
) -> list[Row]:
    rows = []
    for record in read_records(Header(path, required, columns or {})):
        cells = zip(record.names, record.cells, strict=True)
        rows.append(Row(record.line, {name: cell.strip() for name, cell in cells if name}))
    return rows


def read_records(header: Header, *, quoted: bool = True) -> Iterator[Record]:
    """Yields one row at a time, with cells that are not stripped."""
    allowance = None
    for record in _records(header, quoted):
        # Short rows under a very wide header are filled up, so even plain text can grow.
        allowance = allowance or Allowance(header.path)
        allowance.take(len(record.cells))
        yield record


def _records(header: Header, quoted: bool) -> Iterator[Record]:
    path, suffix = header.path, header.path.suffix.lower()
    # Imported here, so that reading a config loads neither library.
    if suffix == ".xlsx":
        from fedasr.corpora.workbooks import workbook_records

        yield from workbook_records(header)
    elif suffix in (".parquet", ".arrow"):
        from fedasr.corpora.arrow_files import ArrowTable

        yield from ArrowTable(header).records()
    else:
        with _as_text(path), path.open(encoding="utf-8-sig") as lines:
            if suffix in (".json", ".jsonl"):
                yield from _json_records(lines, header)
            else:
                yield from delimited_records(lines, header, quoted=quoted)


@contextmanager
def _as_text(path: Path) -> Iterator[None]:
    try:
        Allowance(path).take(path.stat().st_size)
        yield
    except UnicodeDecodeError as error:
        raise InputError(f'{path} is not UTF-8 text. Save it as UTF-8 ("CSV UTF-8").') from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error


def _json_records(lines: Iterator[str], header: Header) -> Iterator[Record]:
    names: dict[tuple[str, ...], tuple[str, ...]] = {}
    for line, entry in _json_entries(lines, header.path):
        if not isinstance(entry, dict):
            raise InputError(f"{header.path}, line {line}: each row must be one JSON object.")
        if (keys := tuple(entry)) not in names:
            names[keys] = header.names(keys, line)
        yield Record(line, names[keys], [_cell(value) for value in entry.values()])


def _cell(value: object) -> str:
    """Hugging Face writes a recording as {"path": ...}."""
    value = value.get("path", value) if isinstance(value, dict) else value
    return "" if value is None else str(value)


def _json_entries(lines: Iterator[str], path: Path) -> Iterator[tuple[int, Any]]:
    """An object on each line, as NeMo has it. In a list or a dictionary, entries count as lines."""

    def parsed(source: str, line: int) -> Any:
        try:
            return json.loads(source)
        except (ValueError, RecursionError) as error:
            line += getattr(error, "lineno", 1) - 1
            raise InputError(f"{path}, line {line}: not JSON ({error}).") from error

    for line, source in enumerate(lines, start=1):
        if not (source := source.strip()):
            continue
        if source == "{" or source.startswith("["):
            source = "".join(chain([source, "\n"], lines))
        entry = parsed(source, line)
        if isinstance(entry, dict) and entry and all(isinstance(v, dict) for v in entry.values()):
            entry = list(entry.values())
        yield from enumerate(entry, start=1) if isinstance(entry, list) else [(line, entry)]
