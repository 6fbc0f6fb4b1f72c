"""The rows of a table, whatever its file format."""

import csv
import json
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any

from fedasr.corpora.headers import WITHIN_LINES, Allowance, Header, Record, parse_columns
from fedasr.corpora.utterances import AUDIO_SUFFIXES
from fedasr.errors import InputError, failing_as, listing

_SEPARATORS = ",;\t|"
_MOST_LINES_IN_A_CELL = 200
_QUOTED = re.compile(r'\s*"((?:[^"]|"")*)"\s*')
_MOST_UNPACKED = 100 * 2**20
# Programs write formulas without working them out, and calamine reads those as empty cells.
_NO_RESULT = re.compile(rb'<c r="(\w+)"(?: s="\d+")?><f[^<]*</f>(?:<v ?/>|<v></v>)?</c>')


def read_text(path: Path) -> str:
    with _as_text(path):
        return path.read_text(encoding="utf-8-sig")


def read_table(
    path: Path, required: Sequence[str], columns: Sequence[str] = ()
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields each row's line, and its cells by column."""
    for record in read_records(Header(path, required, parse_columns(columns))):
        cells = zip(record.names, record.cells, strict=True)
        yield record.line, {name: cell.strip() for name, cell in cells if name}


def read_records(header: Header, *, quoted: bool = True) -> Iterator[Record]:
    """Yields one row at a time, with cells that are not stripped."""
    path, suffix = header.path, header.path.suffix.lower()
    if suffix == ".xlsx":
        yield from _workbook_records(header)
    elif suffix in (".parquet", ".arrow"):
        # Imported here, like calamine below, so that reading a config loads neither library.
        from fedasr.corpora.arrow_files import arrow_records

        yield from arrow_records(header)
    else:
        with _as_text(path), path.open(encoding="utf-8-sig") as lines:
            if suffix in (".json", ".jsonl"):
                yield from _json_records(lines, header)
            else:
                yield from _delimited_records(lines, header, quoted)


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
        # Hugging Face writes a recording as {"path": ...}.
        values = (v.get("path", v) if isinstance(v, dict) else v for v in entry.values())
        yield Record(line, names[keys], ["" if value is None else str(value) for value in values])


def _json_entries(lines: Iterator[str], path: Path) -> Iterator[tuple[int, Any]]:
    """An object on each line, as NeMo has it. In a list or a dictionary, entries count as lines."""
    for line, source in enumerate(lines, start=1):
        if not (source := source.strip()):
            continue
        if source == "{" or source.startswith("["):
            source = "".join(chain([source, "\n"], lines))
        try:
            entry = json.loads(source)
        except (ValueError, RecursionError) as error:
            line += getattr(error, "lineno", 1) - 1
            raise InputError(f"{path}, line {line}: not JSON ({error}).") from error
        if isinstance(entry, dict) and entry and all(isinstance(v, dict) for v in entry.values()):
            entry = list(entry.values())
        yield from enumerate(entry, start=1) if isinstance(entry, list) else [(line, entry)]


def _delimited_records(lines: Iterator[str], header: Header, quoted: bool) -> Iterator[Record]:
    """Reads CSV and TSV as people save them. Without `quoted`, a quotation mark is always text."""
    top = list(islice(lines, WITHIN_LINES)) or [""]
    candidates = [
        (number, separator, [cell.strip().strip('"') for cell in line.split(separator)])
        for number, line in enumerate(top, start=1)
        for separator in _SEPARATORS
    ]
    start, separator, _ = min(candidates, key=lambda candidate: header.misfit(candidate[2]))
    # A copy of a tee looks ahead, for the rest of a cell that has line breaks.
    (rest,) = tee(enumerate(chain(top[start - 1 :], lines), start), 1)
    titles: list[str] = []
    allowance = Allowance(header.path)
    for number, line in rest:
        line, width = line.rstrip(" \n"), len(titles)
        cells = line.split(separator)
        if quoted and '"' in line:
            try:
                cells, further = _with_quotes(line, tee(rest)[1], separator, width)
            except csv.Error as error:
                where = f"{header.path}, line {number}"
                raise InputError(f"{where}: check its quotes ({error}).") from error
            for _ in range(further):
                next(rest)
        if not titles:
            titles, names = cells, header.names(cells, start)
            continue
        if len(cells) != width:
            if "".join(cells[width:]).strip():
                raise InputError(
                    f"{header.path}, line {number}: more cells than the header's {width}. "
                    f"Put quotes around a cell that contains {separator!r}."
                )
            cells = [*cells, *[""] * width][:width]
        if any(map(str.strip, cells)) and cells != titles:
            # Short rows under a very wide header are filled up, so even plain text can grow.
            allowance.take(width)
            yield Record(number, names, cells)


def _with_quotes(
    line: str, ahead: Iterator[tuple[int, str]], separator: str, width: int
) -> tuple[list[str], int]:
    """Returns the cells, and how many further lines they take.

    It tells quoting from the quotation marks of a transcript, which must never merge rows.
    """
    following, seen = tee(text for _, text in islice(ahead, _MOST_LINES_IN_A_CELL))
    texts = (text.rstrip(" \n") + "\n" for text in chain([line], following))
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=True, strict=True)
    plain = line.split(separator)
    try:
        cells = next(reader)
        swallowed = islice(seen, reader.line_num - 1)
        if any(_is_row(other.split(separator), plain, width) for other in swallowed):
            raise csv.Error("one that opens here closes in a later row")
    except csv.Error:
        # Transcripts hold no tabs, so there a row may also lack its empty last cells.
        if len(plain) == width or (separator == "\t" and width):
            return [_unquoted(cell) for cell in plain], 0
        raise
    return cells, reader.line_num - 1


def _is_row(cells: list[str], opening: list[str], width: int) -> bool:
    """Tells a new row from the rest of a cell that has a line break."""
    if _names_audio(opening):
        return _names_audio(cells)
    # If the first cell has the break, the last line alone has a row's width, and closes it.
    return len(cells) >= width > 0 and not cells[0].rstrip().endswith('"')


def _names_audio(cells: list[str]) -> bool:
    return any(cell.strip().strip('"').lower().endswith(AUDIO_SUFFIXES) for cell in cells)


def _unquoted(cell: str) -> str:
    return quoted[1].replace('""', '"') if (quoted := _QUOTED.fullmatch(cell)) else cell


def _workbook_records(header: Header) -> Iterator[Record]:
    """Reads the one sheet that has our columns, as it looks: formulas by their results."""
    path, sheets = header.path, _sheets(header.path)
    tops = {title: min(rows[:WITHIN_LINES], key=header.misfit) for title, rows in sheets.items()}
    if len(fitting := [title for title, top in tops.items() if not header.lacks(top)]) > 1:
        raise InputError(
            f"{path}: the sheets {listing(fitting)} all have the columns. Put the rows on one "
            "sheet, or hide the others."
        )
    title = min(tops, key=lambda title: header.misfit(tops[title]))
    rows, titles = sheets[title], tops[title]
    start = rows.index(titles) + 1
    names, allowance = header.names(titles, start), Allowance(path)
    for line, cells in enumerate(rows[start:], start + 1):
        if any(cells) and cells != titles:
            allowance.take(sum(map(len, cells)))
            yield Record(line, names, cells)


def _sheets(path: Path) -> dict[str, list[list[str]]]:
    from python_calamine import SheetVisibleEnum, load_workbook

    with failing_as(f"{path} is not a readable .xlsx workbook. Save it without a password"):
        with zipfile.ZipFile(path) as archive:
            Allowance(path, _MOST_UNPACKED).take(sum(m.file_size for m in archive.infolist()))
            for name in archive.namelist():
                if cell := _NO_RESULT.search(archive.read(name)):
                    raise InputError(
                        f"{path}: the formula in {cell[1].decode()} has no stored result. "
                        "Open the workbook in a spreadsheet program, and save it."
                    )
        with load_workbook(path) as book:
            shown = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
            return {
                name: _sheet_rows(book.get_sheet_by_name(name, load_merged_cells=True))
                for name in shown or book.sheet_names
            }


def _sheet_rows(sheet: Any) -> list[list[str]]:
    cells = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    # A speaker or a class is often merged down over its rows. Across, it is a title.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges:
        for row in cells[top + 1 : bottom + 1]:
            row[left : left + 1] = cells[top][left : left + 1]
    return [list(map(_text, row)) for row in cells] or [[]]


def _text(cell: object) -> str:
    """Every number is a float, also one that names a file. An error such as #N/A has a `value`."""
    text = str(getattr(cell, "value", cell))
    return text.removesuffix(".0") if isinstance(cell, float) else text.strip()
