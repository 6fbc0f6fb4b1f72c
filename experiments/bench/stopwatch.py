"""Seconds an update by three clocks, and our ServerApp with these clocks on it."""

import os
import time
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from fedasr.storage.files import write_private
from server.app import server_app
from server.federation.inbox import TRAINING

PACE_FILE = "FEDASR_PACE_FILE"
"""The environment variable that says where a ServerApp leaves its pace."""


class Pace(BaseModel):
    wall: float
    thread: float
    """CPU time of the thread that reports progress."""
    process: float


class Stopwatch:
    """A `Progress` that notes when each step of the training ends."""

    def __init__(self, steps_an_update: int = 1) -> None:
        self._steps, self._ticks = steps_an_update, dict[int, np.ndarray]()

    def __call__(self, done: int, due: int, stage: str = "") -> None:
        if done and done % self._steps == 0 and stage in ("", TRAINING):
            clocks = [time.perf_counter(), time.thread_time(), time.process_time()]
            self._ticks.setdefault(done // self._steps, np.array(clocks))

    def pace(self) -> Pace:
        """From the end of the first update, which also pays for starting up."""
        first, last = min(self._ticks), max(self._ticks)
        wall, thread, process = (self._ticks[last] - self._ticks[first]) / max(last - first, 1)
        return Pace(wall=wall, thread=thread, process=process)


def _tick(watch: Stopwatch, done: int, due: int, stage: str = "") -> None:
    watch(done, due, stage)
    if done == due > 0:
        write_private(Path(os.environ[PACE_FILE]), watch.pace().model_dump_json())


app = server_app(progress=partial(_tick, Stopwatch()))
