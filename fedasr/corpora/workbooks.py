"""Excel workbooks, read as their cells look: merged cells filled, formulas by their results."""

import warnings
import zipfile
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils import get_column_letter
from openpyxl.worksheet._reader import WorkSheetParser

from fedasr.corpora.headers import WITHIN_LINES, Allowance, Header, Record
from fedasr.errors import InputError, first_line, listing

MAX_UNPACKED_BYTES = 100 * 2**20

_Rows = dict[int, dict[int, str]]
"""The text of each cell that has some, by row and column."""
_NO_RESULT = "\0"


def workbook_records(header: Header) -> Iterator[Record]:
    """Yields the rows of the one sheet that has our columns."""
    path, sheets = header.path, _sheets(header.path)
    tops = {title: _header_line(rows, header) for title, rows in sheets.items()}
    if len(fitting := [title for title, (lacking, _, _) in tops.items() if not lacking]) > 1:
        raise InputError(
            f"{path}: the sheets {listing(fitting)} all have the columns. Put the rows on one "
            "sheet, or hide the others."
        )
    title = min(tops, key=lambda title: tops[title][:2])
    rows, start = sheets[title], tops[title][2]
    titles = rows.get(start, {})
    names, allowance = header.names(list(titles.values()), start), Allowance(path)
    for line, cells in sorted(rows.items()):
        if lacking := [column for column, text in cells.items() if text == _NO_RESULT]:
            raise InputError(
                f"{path}: the formula in {get_column_letter(lacking[0])}{line} has no stored "
                "result. Open the workbook in a spreadsheet program, and save it."
            )
        shown = [cells.get(column, "") for column in titles]
        if line > start and any(shown) and cells != titles:
            allowance.take(len(shown))
            yield Record(line, names, shown)


def _sheets(path: Path) -> dict[str, _Rows]:
    try:
        with zipfile.ZipFile(path) as archive:
            Allowance(path, MAX_UNPACKED_BYTES).take(sum(m.file_size for m in archive.infolist()))
        # It warns of styles and extensions that it would lose on saving.
        with (
            warnings.catch_warnings(action="ignore", category=UserWarning),
            closing(openpyxl.load_workbook(path, read_only=True, keep_links=False)) as book,
        ):
            visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            allowance = Allowance(path)
            return {sheet.title: _rows(sheet, allowance) for sheet in visible or book.worksheets}
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(
            f"{path} is not a readable .xlsx workbook ({first_line(error)}). "
            "Save it as one, without a password."
        ) from error


def _header_line(rows: _Rows, header: Header) -> tuple[int, bool, int]:
    """How many of our columns the best line lacks, whether it is a mere title, and its number."""
    lines = {line: list(rows.get(line, {}).values()) for line in range(1, WITHIN_LINES + 1)}
    return min((len(header.lacks(titles)), len(titles) < 2, line) for line, titles in lines.items())


def _rows(sheet: Any, allowance: Allowance) -> _Rows:
    """openpyxl's own sheets make a cell for each place in a range, which can be a billion."""
    rows: _Rows = {}
    book = sheet.parent
    with sheet._get_source() as source:
        dates = book.epoch, book._date_formats, book._timedelta_formats
        parser = _Parser(source, sheet._shared_strings, True, *dates)
        for cell in (cell for _, cells in parser.parse() for cell in cells):
            if cell["value"] is not None and (text := str(cell["value"]).strip()):
                allowance.take(len(text))
                rows.setdefault(cell["row"], {})[cell["column"]] = text
    # A speaker or a class is often merged down over its rows. Across, it is a title.
    lines = sorted(rows)
    for merged in parser.merged_cells.mergeCell if parser.merged_cells else ():
        if shown := rows.get(merged.min_row, {}).get(merged.min_col):
            first, last = (bisect_right(lines, end) for end in (merged.min_row, merged.max_row))
            allowance.take((last - first) * len(shown))
            for line in lines[first:last]:
                rows[line][merged.min_col] = shown
    return rows


class _Parser(WorkSheetParser):
    def parse_cell(self, element: Any) -> Any:
        """Tells a formula that was never worked out from an empty cell."""
        cell = super().parse_cell(element)
        if cell["value"] is None and cell["data_type"] == "n" and element.find("{*}f") is not None:
            cell["value"] = _NO_RESULT
        return cell
