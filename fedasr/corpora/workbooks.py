"""Excel workbooks, read as their cells look: merged cells filled, formulas by their results."""

import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import openpyxl

from fedasr.corpora.headers import WITHIN_LINES, Header, Record
from fedasr.errors import InputError, first_line, listing

MAX_UNPACKED_BYTES = 100 * 2**20


def workbook_records(header: Header) -> Iterator[Record]:
    """Of the one sheet that has our columns."""
    path = header.path
    book = _open(path, results=False)
    sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    tops = {sheet: _header_line(sheet, header) for sheet in sheets or book.worksheets}
    fitting = [sheet for sheet, (lacking, _, _) in tops.items() if not lacking]
    if len(fitting) > 1:
        raise InputError(
            f"{path}: the sheets {listing(sheet.title for sheet in fitting)} all have the "
            "columns. Put the rows on one sheet, or hide the others."
        )
    sheet = min(tops, key=lambda sheet: tops[sheet][:2])
    start = tops[sheet][2]
    rows = _rows(sheet, path)
    titles = rows.get(start, {})
    columns = range(1, max(titles, default=0) + 1)
    names = header.names([titles.get(column, "") for column in columns], start)
    for line, cells in sorted(rows.items()):
        shown = [cells.get(column, "") for column in columns]
        if line > start and any(shown) and cells != titles:
            yield Record(line, names, shown)


def _open(path: Path, *, results: bool) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > MAX_UNPACKED_BYTES:
            limit = MAX_UNPACKED_BYTES // 2**20
            raise InputError(f"{path} unpacks to over the limit of {limit} MiB. Save it as CSV.")
        # It warns of styles and extensions that it would lose on saving.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return openpyxl.load_workbook(path, data_only=results, keep_links=False)
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(
            f"{path} is not a readable .xlsx workbook ({first_line(error)}). "
            "Save it as one, without a password."
        ) from error


def _header_line(sheet: Any, header: Header) -> tuple[int, bool, int]:
    """How many of our columns the best line lacks, whether it is a mere title, and its number."""
    lines: list[list[str]] = [[] for _ in range(WITHIN_LINES)]
    for (row, _), cell in sheet._cells.items():
        if row <= WITHIN_LINES and cell.value is not None:
            lines[row - 1].append(str(cell.value))
    return min((len(header.lacks(t)), len(t) < 2, line) for line, t in enumerate(lines, start=1))


def _rows(sheet: Any, path: Path) -> dict[int, dict[int, str]]:
    """The text of each cell that has some, by row and column."""
    rows: dict[int, dict[int, str]] = {}
    results = None
    # `iter_rows` would make every cell up to the last formatted one, which can be a billion.
    for (row, column), cell in sheet._cells.items():
        if cell.data_type == "f":
            results = results or _open(path, results=True)[sheet.title]
            cell = results.cell(row, column)
            if cell.value is None and cell.data_type == "n":
                raise InputError(
                    f"{path}: the formula in {cell.coordinate} has no stored result. "
                    "Open the workbook in a spreadsheet program, and save it."
                )
        if cell.value is not None and (text := str(cell.value).strip()):
            rows.setdefault(row, {})[column] = text
    # A speaker or a class is often merged down over its rows. Across, it is a title.
    for merged in sheet.merged_cells.ranges:
        if shown := rows.get(merged.min_row, {}).get(merged.min_col):
            for row in range(merged.min_row + 1, merged.max_row + 1):
                if row in rows:
                    rows[row][merged.min_col] = shown
    return rows
