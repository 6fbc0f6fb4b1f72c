"""Our ServerApp, with a clock on it."""

import os
from pathlib import Path

from experiments.bench.stopwatch import PACE_FILE, Stopwatch
from fedasr.storage.files import write_private
from server.app import server_app

_watch = Stopwatch()


def _tick(done: int, due: int, stage: str = "") -> None:
    _watch(done, due, stage)
    if done == due > 0:
        write_private(Path(os.environ[PACE_FILE]), _watch.pace().model_dump_json())


app = server_app(progress=_tick)
