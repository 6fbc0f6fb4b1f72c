"""Progress with the time left: a bar in a terminal, and a line now and then in a log."""

import time
from datetime import timedelta
from typing import Self

import rich.progress

from fedasr.report.terminal import Console

_LINE_EVERY_SECONDS = 30


class ProgressBar:
    def __init__(self, unit: str = "updates") -> None:
        """`unit` is what a stage without a name counts."""
        self._console = Console(stderr=True)
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeRemainingColumn(),
            console=self._console,
            speed_estimate_period=600,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task(unit, total=None)
        self._unit, self._shown = unit, 0.0

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def __call__(self, done: int, due: int, stage: str = "") -> None:
        # The first step also pays for starting up, so the pace is taken after it.
        change = self._bar.reset if done <= 1 else self._bar.update
        change(self._task, total=due, completed=done, description=stage or self._unit)
        is_time = done in (0, due) or time.monotonic() - self._shown > _LINE_EVERY_SECONDS
        if is_time and not self._console.is_terminal:
            left = self._bar.tasks[0].time_remaining
            pace = f", {timedelta(seconds=left)} left" if left else ""
            count = f"{done} of {due}"
            self.say(f"{stage}: {count}{pace}" if stage else f"{count} {self._unit}{pace}")
            self._shown = time.monotonic()

    def say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)
