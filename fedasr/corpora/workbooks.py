"""Excel workbooks, read as their cells look: merged cells filled, formulas by their results."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from python_calamine import CellError, SheetVisibleEnum, load_workbook

from fedasr.corpora.headers import WITHIN_LINES, Allowance, Header, Record
from fedasr.errors import InputError, failing_as, listing

_MOST_UNPACKED = 100 * 2**20
# Programs write formulas without working them out, and calamine reads those as empty cells.
_NO_RESULT = re.compile(rb'<c r="(\w+)"(?: s="\d+")?><f[^<]*</f>(?:<v ?/>|<v></v>)?</c>')


def workbook_records(header: Header) -> Iterator[Record]:
    """Yields the rows of the one sheet that has our columns."""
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
                name: _rows(book.get_sheet_by_name(name, load_merged_cells=True))
                for name in shown or book.sheet_names
            }


def _rows(sheet: Any) -> list[list[str]]:
    cells = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    # A speaker or a class is often merged down over its rows. Across, it is a title.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges:
        for row in cells[top + 1 : bottom + 1]:
            row[left : left + 1] = cells[top][left : left + 1]
    return [list(map(_text, row)) for row in cells] or [[]]


def _text(cell: object) -> str:
    """Every number is a float, also one that names a file."""
    text = cell.value if isinstance(cell, CellError) else str(cell)
    return text.removesuffix(".0") if isinstance(cell, float) else text.strip()
