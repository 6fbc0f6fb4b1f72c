"""CSV and TSV, as people, programs and spreadsheets save them."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice

from fedasr.corpora.headers import WITHIN_LINES, Header, Record
from fedasr.corpora.utterances import AUDIO_SUFFIXES
from fedasr.errors import InputError

_SEPARATORS = ",;\t|"
_MOST_LINES_IN_A_CELL = 200
_QUOTED = re.compile(r'\s*"((?:[^"]|"")*)"\s*')


def delimited_records(lines: Iterator[str], header: Header, *, quoted: bool) -> Iterator[Record]:
    """Without `quoted`, a quotation mark is always text."""
    top = list(islice(lines, WITHIN_LINES)) or [""]
    # The header is the line, and the separator the one, that yield the most of our columns.
    candidates = [
        (number, separator, [cell.strip().strip('"') for cell in line.split(separator)])
        for number, line in enumerate(top, start=1)
        for separator in _SEPARATORS
    ]
    start, separator, _ = min(candidates, key=lambda c: (len(header.lacks(c[2])), len(c[2]) < 2))
    splitter = _Splitter(chain(top[start - 1 :], lines), separator, start, quoted)
    try:
        rows = iter(splitter)
        titles = next(rows)
        names = header.names(titles, start)
        splitter.width = width = len(titles)
        for cells in rows:
            if len(cells) != width:
                if "".join(cells[width:]).strip():
                    raise InputError(
                        f"{header.path}, line {splitter.line}: more cells than the header's "
                        f"{width}. Put quotes around a cell that contains {separator!r}."
                    )
                cells = [*cells, *[""] * width][:width]
            if any(map(str.strip, cells)) and cells != titles:
                yield Record(splitter.line, names, cells)
    except csv.Error as error:
        where = f"{header.path}, line {splitter.line}"
        raise InputError(f"{where}: check its quotes ({error}).") from error


class _Splitter:
    """A splitter cuts lines into cells.

    It tells quoting from the quotation marks of a transcript, which must never merge rows.
    """

    def __init__(self, lines: Iterator[str], separator: str, line: int, quoted: bool) -> None:
        self._lines, self._separator, self._quoted = lines, separator, quoted
        self._ahead: deque[str] = deque()
        self.line, self.width = line, 0

    def __iter__(self) -> Iterator[list[str]]:
        while (
            line := self._ahead.popleft() if self._ahead else next(self._lines, None)
        ) is not None:
            line, taken = line.rstrip(" \n"), 1
            if self._quoted and '"' in line:
                cells, taken = self._with_quotes(line)
            else:
                cells = line.split(self._separator)
            yield cells
            self.line += taken

    def _with_quotes(self, line: str) -> tuple[list[str], int]:
        """Returns the cells, and how many lines they take."""
        reader = csv.reader(
            (text.rstrip(" \n") + "\n" for text in chain([line], self._peek())),
            delimiter=self._separator,
            skipinitialspace=True,
            strict=True,
        )
        plain = line.split(self._separator)
        try:
            cells = next(reader)
            swallowed = list(islice(self._ahead, reader.line_num - 1))
            if any(self._is_row(other, _names_audio(plain)) for other in swallowed):
                raise csv.Error("one that opens here closes in a later row")
        except csv.Error:
            if not self._fits_without_quoting(plain):
                raise
            return [_unquoted(cell) for cell in plain], 1
        for _ in swallowed:
            self._ahead.popleft()
        return cells, reader.line_num

    def _peek(self) -> Iterator[str]:
        yield from list(self._ahead)
        for line in islice(self._lines, _MOST_LINES_IN_A_CELL - len(self._ahead)):
            self._ahead.append(line)
            yield line

    def _is_row(self, line: str, rows_name_audio: bool) -> bool:
        """Tells a new row from the rest of a cell that has a line break."""
        cells = line.split(self._separator)
        if rows_name_audio:
            return _names_audio(cells)
        # If the first cell has the break, the last line alone has a row's width, and closes it.
        return len(cells) >= self.width > 0 and not cells[0].rstrip().endswith('"')

    def _fits_without_quoting(self, cells: list[str]) -> bool:
        """Transcripts hold no tabs, so there a row may also lack its empty last cells."""
        if self._separator == "\t":
            return self.width > 0
        return len(cells) == self.width


def _names_audio(cells: list[str]) -> bool:
    return any(cell.strip().strip('"').lower().endswith(AUDIO_SUFFIXES) for cell in cells)


def _unquoted(cell: str) -> str:
    return quoted[1].replace('""', '"') if (quoted := _QUOTED.fullmatch(cell)) else cell
