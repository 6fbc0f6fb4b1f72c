"""Progress with the time left: a bar in a terminal, and a line now and then in a log."""

import time
from datetime import timedelta

from fedasr.report.terminal import plain_console

_LINE_EVERY_SECONDS = 30
_BAR_WIDTH = 24


class Meter:
    def __init__(self, unit: str = "updates") -> None:
        self._console, self._unit = plain_console(stderr=True), unit
        self._first: tuple[int, float] | None = None
        self._shown = 0.0

    def __call__(self, done: int, due: int) -> None:
        now = time.monotonic()
        # The first update also pays for starting up, so the pace is taken after it.
        if self._first is None or done < self._first[0]:
            self._first = (done, now) if done else None
        text = f"{done} of {due} {self._unit}"
        if self._first and self._first[0] < done < due:
            pace = (now - self._first[1]) / (done - self._first[0])
            text += f", {timedelta(seconds=round(pace * (due - done)))} left"
        if self._console.is_terminal:
            bar = "━" * (_BAR_WIDTH * done // max(due, 1))
            self._console.file.write(f"\r{bar:·<{_BAR_WIDTH}} {text}\x1b[K" + "\n" * (done == due))
            self._console.file.flush()
        elif done in (0, due) or now - self._shown > _LINE_EVERY_SECONDS:
            self._console.print(text)
            self._shown = now

    def say(self, text: str) -> None:
        self._console.print(("\r" if self._console.is_terminal else "") + text, soft_wrap=True)
