"""What a terminal shows: pages, tables, and progress with the time left."""

import sys
import time
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import rich.console
import rich.progress
import rich.table
from rich import box
from rich.cells import cell_len
from rich.text import Text

from fedasr.errors import Skipped, printable
from fedasr.report.page import Detail, Page
from fedasr.report.tables import Table
from fedasr.skips import by_cause, total
from fedasr.storage.files import PAGE_FILE, RESULT_FILE

_STYLES = {"leaks": "bold red", "not detected": "bold green", "inconclusive": "bold yellow"}
_PROSE, _PROSE_WIDTH, _PADDING = 30, 22, 3
_LINE_EVERY_SECONDS = 30


class Console(rich.console.Console):
    """This console prints users' text as text: never as markup, or as a command to the terminal."""

    def __init__(self, *, stderr: bool = False, width: int | None = None) -> None:
        # A notebook's kernel asks for color, and would then get every frame of a progress bar.
        is_terminal = None if (sys.stderr if stderr else sys.stdout).isatty() else False
        plain: Any = {"markup": False, "emoji": False, "highlight": False, "force_jupyter": False}
        super().__init__(stderr=stderr, width=width, force_terminal=is_terminal, **plain)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)

    def print_table(self, table: Table) -> None:
        """No word is broken. A table that is too wide goes on below, after its first column."""
        first, *others = zip(table.header, *table.text_rows, strict=True)
        parts = [[first]]
        for column in others:
            if len(parts[-1]) > 1 and _width([*parts[-1], column]) > self.width:
                parts.append([first])
            parts[-1].append(column)
        for part in parts:
            widths = [max(_least(column), *map(cell_len, column[1:] or column)) for column in part]
            while sum(widths) + _PADDING * len(part) > max(self.width, _width(part)):
                widths[max(range(len(part)), key=lambda i: widths[i] - _least(part[i]))] -= 1
            view = rich.table.Table(box=box.SIMPLE_HEAD, pad_edge=False)
            for (heading, *_), width in zip(part, widths, strict=True):
                view.add_column(heading, width=width, overflow="fold")
            for row in list(zip(*part, strict=True))[1:]:
                view.add_row(*row)
            self.print(view)

    def print_skipped(self, skipped: Sequence[Skipped], most: int = 3) -> None:
        for cause, alike in by_cause(skipped).items():
            for skip in alike[:most]:
                self.print(f"Skipped {skip.path}: {skip.reason}", soft_wrap=True)
            if total(alike) > len(alike[:most]):
                self.print(f"... {total(alike):,} in all: {cause}", soft_wrap=True)

    def print_page(self, page: Page, folder: Path) -> None:
        for section in page.sections:
            if isinstance(section, Detail):
                continue
            if section.title:
                self.print(f"\n{section.title}", style="bold")
            for table in section.without_links().tables.values():
                if table.caption:
                    self.print(f"\n{table.caption}")
                self.print_table(table)
            for line in filter(None, [section.text, *section.points]):
                self.print(line)
            if section.code:
                self.print(section.code, soft_wrap=True)
        self.print()
        if page.verdict:
            style = _STYLES.get(page.verdict, "bold")
            self.print(Text.assemble("Verdict: ", (page.verdict, style)))
        self.print("\n\n".join(filter(None, [page.lead, page.grounds])))
        self.print(f"Report: {folder / PAGE_FILE}\nResult: {folder / RESULT_FILE}", soft_wrap=True)


def _least(column: Sequence[str]) -> int:
    """Its longest word, but a sentence is not set one word to a line."""
    longest = max(map(cell_len, " ".join(column).split()), default=1)
    is_prose = any(cell_len(cell) > _PROSE for cell in column[1:])
    return max(min(longest, _PROSE), _PROSE_WIDTH * is_prose)


def _width(columns: Sequence[Sequence[str]]) -> int:
    return sum(_least(column) + _PADDING for column in columns)


class ProgressBar(rich.progress.Progress):
    """It is a bar in a terminal, and a line now and then in a log."""

    def __init__(self, unit: str = "updates") -> None:
        """`unit` is what a stage without a name counts."""
        console = Console(stderr=True)
        super().__init__(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeRemainingColumn(),
            console=console,
            speed_estimate_period=600,
            transient=True,
            disable=not console.is_terminal,
        )
        self._task, self._unit, self._shown = self.add_task(unit, total=None), unit, 0.0

    def stop(self) -> None:
        """Its own would write an empty line into a log."""
        self.live.stop()

    def __call__(self, done: int, due: int, stage: str = "") -> None:
        # The first step also pays for starting up, so the pace is taken after it.
        change = self.reset if done <= 1 else self.update
        change(self._task, total=due, completed=done, description=stage or self._unit)
        is_time = done in (0, due) or time.monotonic() - self._shown > _LINE_EVERY_SECONDS
        if is_time and self.disable:
            left = self.tasks[0].time_remaining
            pace = f", {timedelta(seconds=left)} left" if left else ""
            count = f"{done} of {due}"
            self.say(f"{stage}: {count}{pace}" if stage else f"{count} {self._unit}{pace}")
            self._shown = time.monotonic()

    def say(self, text: str) -> None:
        self.console.print(text, soft_wrap=True)
