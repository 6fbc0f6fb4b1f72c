"""A result in the terminal."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

import rich.table
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from fedasr.corpora.values import tidy
from fedasr.errors import Skipped
from fedasr.report.audit_page import attack_table
from fedasr.report.overview_page import overview_table, untested
from fedasr.report.page import PAGE_FILE, Page
from fedasr.report.speech_pages import SPEAKER_TERMS, TEXT_TERMS, speaker_table, text_table
from fedasr.report.tables import Table
from fedasr.report.wording import ONE_QUESTION, cautions, limits
from fedasr.results.findings import (
    RESULT_FILE,
    Findings,
    Overview,
    Result,
    SpeakerResult,
    TextResult,
)
from fedasr.skips import by_cause

_STYLES = {"leaks": "bold red", "not detected": "bold green", "inconclusive": "bold yellow"}
_SKIPS_SHOWN = 3
_GAP, _EDGES = 3, 2
_WORD = re.compile(r"\([^()]{1,18}\)|\S+")
"""An interval counts as one."""
_LEAST_FOR_PROSE = 30
"""The width that a long cell gets at least. No word asks for more."""


def plain_console(*, stderr: bool = False, width: int | None = None) -> Console:
    """Users' text is never read as markup."""
    return Console(
        stderr=stderr,
        width=width,
        markup=False,
        emoji=False,
        highlight=False,
        force_jupyter=False,
        # A notebook's kernel asks for color, and would then get every frame of a progress bar.
        force_terminal=None if (sys.stderr if stderr else sys.stdout).isatty() else False,
    )


def print_table(table: Table, console: Console) -> None:
    """A table that is too wide goes on below, with the columns that name its rows once more."""
    columns: list[Sequence[str]] = list(zip(table.header, *table.text_rows, strict=True))
    if table.rows and not _fits(columns, console.width):
        columns = [columns[0], *(column for column in columns[1:] if any(column[1:]))]
    is_named = len(set(columns[0])) == len(columns[0])
    names = columns[: 1 if is_named or not _fits(columns[:2], console.width * 2 // 3) else 2]
    parts = [list(names)]
    for column in columns[len(names) :]:
        if len(parts[-1]) > len(names) and not _fits([*parts[-1], column], console.width):
            parts.append(list(names))
        parts[-1].append(column)
    for number, part in enumerate(parts):
        view = rich.table.Table(box=box.SIMPLE_HEAD, pad_edge=False)
        header, *rows = zip(*part, strict=True)
        for heading, width in zip(header, _widths(part, console.width), strict=True):
            view.add_column(heading, width=width, overflow="fold")
        for row in rows:
            if number == 0 or any(row[len(names) :]):
                view.add_row(*row)
        console.print(view)


def _least_width(column: Sequence[str]) -> int:
    """No word is broken, and a sentence is not set one word to a line."""
    words = (word for cell in column for word in _WORD.findall(cell))
    is_prose = any(cell_len(cell) > _LEAST_FOR_PROSE for cell in column[1:])
    return _LEAST_FOR_PROSE if is_prose else max(map(cell_len, words), default=1)


def _fits(columns: Sequence[Sequence[str]], width: int) -> bool:
    return sum(map(_least_width, columns)) + _GAP * (len(columns) - 1) + _EDGES <= width


def _widths(columns: Sequence[Sequence[str]], width: int) -> list[int | None]:
    """What is spare goes to the cells before the headings, and first to those that lack least."""
    if not _fits(columns, width):
        return [None] * len(columns)
    widths = list(map(_least_width, columns))
    spare = width - sum(widths) - _GAP * (len(columns) - 1) - _EDGES
    for first_row in (1, 0):
        lacks = [
            max(max(map(cell_len, column[first_row:]), default=0) - has, 0)
            for column, has in zip(columns, widths, strict=True)
        ]
        for index in sorted(range(len(columns)), key=lacks.__getitem__):
            given = min(lacks[index], spare)
            widths[index] += given
            spare -= given
    return list(widths)


def print_skipped(skipped: Sequence[Skipped], console: Console, most: int = _SKIPS_SHOWN) -> None:
    """`most` of each cause."""
    for cause in by_cause(skipped, most):
        for skip in cause.examples:
            console.print(tidy(f"Skipped {skip.path}: {skip.reason}"), soft_wrap=True)
        if cause.count > len(cause.examples):
            console.print(tidy(f"... {cause.count:,} in all: {cause.reason}"), soft_wrap=True)


def print_page(page: Page, folder: Path, console: Console) -> None:
    """The sections that are not only detail, and then the conclusion."""
    for section in page.sections:
        if section.in_terminal:
            console.print(Text(f"\n{section.title}", "bold"))
            for table in section.tables.values():
                print_table(table, console)
            for point in section.points:
                console.print(point)
    console.print(f"\n{page.lead}")
    _print_paths(folder, console)


def print_overview(overview: Overview, folder: Path, console: Console) -> None:
    print_table(overview_table(overview), console)
    for line in untested(overview):
        console.print(f"Not tested: {line}")
    _print_verdict(overview, folder, console)


def print_result(result: Findings, folder: Path, console: Console) -> None:
    """Ends with the verdict and the result's path."""
    if isinstance(result, SpeakerResult):
        print_table(speaker_table(result), console)
        console.print(f"{SPEAKER_TERMS}\n")
    elif isinstance(result, TextResult):
        for said, read in result.examples:
            console.print(f"Said: {tidy(said)}\nRead: {read}")
        print_table(text_table(result), console)
        console.print(f"{TEXT_TERMS}\n")
    elif isinstance(result, Result):
        print_table(attack_table(result), console)
        console.print(
            "Balanced accuracy is the share of correct guesses, with each class counting the same; "
            f"guessing gives {result.chance:.2f}. p is how often luck does as well. "
            f"Baselines see no update. {ONE_QUESTION}\n"
        )
    for line in limits(result):
        console.print(line)
    for caution in cautions(result):
        console.print(f"Note: {caution}")
    print_skipped(result.skipped, console)
    _print_verdict(result, folder, console)


def _print_verdict(result: Findings | Overview, folder: Path, console: Console) -> None:
    console.print(Text.assemble("\nVerdict: ", (result.verdict, _STYLES[result.verdict])))
    console.print(result.headline)
    _print_paths(folder, console)


def _print_paths(folder: Path, console: Console) -> None:
    console.print(f"Report: {folder / PAGE_FILE}", soft_wrap=True)
    console.print(f"Result: {folder / RESULT_FILE}", soft_wrap=True)
