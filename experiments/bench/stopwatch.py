"""Seconds an update, by three clocks."""

import time

import numpy as np
from pydantic import BaseModel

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
