"""One timed turn of one way to make updates, in a process of its own."""

import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from experiments.bench import stock
from experiments.launcher.launch import COMPONENTS, run_app, workers_for
from fedasr.errors import AuditError
from fedasr.hardware.machine import detect_hardware, keep_freed_memory, prepare_process
from fedasr.models.weights import Weights
from fedasr.options.audit import AuditConfig
from fedasr.progress import silent
from fedasr.storage.files import write_private
from fedasr.training.task import Failure, Reply
from server.app import server_app
from server.audit.audit import run_audit
from server.audit.preparation import prepare
from server.engines.local import LocalEngine
from server.federation.inbox import TRAINING, Inbox, Wanted
from server.federation.runtime import runtime_for
from server.federation.uploads import Upload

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


BARE, SCRIPT, STOCK = "bare forward and backward pass", "plain script", "stock Flower"
LOCAL, FLOWER = "local engine", "flower engine"
DEFAULT, PRIVATE = "local engine, default attacks", "local engine, default attacks, local-dp"
SERIAL, SERVER = "flower's server, CPU that cannot overlap", "flower's server, all CPU"
WHOLE = {DEFAULT: "default attacks", PRIVATE: "default attacks, local-dp"}
"""The turns whose whole audit is timed too."""
TRAININGS = {"all weights": "", "biases only": "biases"}
TIMED_SERVER = "experiments.bench.turns:app"

Seconds = dict[str, float]


def _plain(row: str, config: AuditConfig) -> Seconds:
    if row == BARE:
        keep_freed_memory()
    hardware, watch = detect_hardware(config.precision, config.device), Stopwatch()
    network, examples = stock.load(config, stock=row == SCRIPT)
    network.to(hardware.device)
    for done, example in enumerate(examples, start=1):
        if row == BARE:
            stock.bare_pass(network, example, hardware)
        else:
            stock.plain_update(network, example, config.local_training.lr)
        watch(done, len(examples))
    return {row: watch.pace().wall}


def _stock_flower(config: AuditConfig) -> Seconds:
    nodes, watch = len(prepare(config).plan.samples), Stopwatch()
    federation = replace(workers_for(config.compute), nodes=nodes)
    run_app(stock.COMPONENTS, config.to_run_config(), federation, watch)
    return {STOCK: watch.pace().wall}


def _local(row: str, config: AuditConfig, **changes: str) -> Seconds:
    keep_freed_memory()
    start, audit = time.perf_counter(), prepare(config.but(**changes))
    # Under noise, each training also gives a noise-free shadow.
    watch = Stopwatch(steps_an_update=2 if audit.is_obscured else 1)
    with runtime_for(audit.config, LocalEngine(audit.config.clients), watch) as runtime:
        run_audit(audit, runtime)
    whole = {WHOLE[row]: time.perf_counter() - start} if row in WHOLE else {}
    return {row: watch.pace().wall, **whole}


def _training(row: str, config: AuditConfig) -> Seconds:
    """One round as `fedasr train` runs it: each update joins the mean, and no attack reads it."""
    keep_freed_memory()
    audit, watch = prepare(config.but(defense=TRAININGS[row])), Stopwatch()
    engine = LocalEngine(audit.config.clients)
    conditions = audit.conditions(audit.global_model(), engine.hardware())

    class TimedInbox(Inbox):
        def receive(self, reply: Reply, sent: Weights) -> None:
            super().receive(reply, sent)
            watch(self.replies, len(self.tasks))

        def fail(self, key: str, failure: Failure) -> None:
            raise AuditError(f"An update failed: {failure}.")

    engine.run(TimedInbox(Wanted(), [Upload(conditions, (each,)) for each in audit.plan.samples]))
    return {row: watch.pace().wall}


def _flower(config: AuditConfig) -> Seconds:
    os.environ[PACE_FILE] = str(config.out.with_name("pace.json"))
    components = COMPONENTS | {"serverapp": TIMED_SERVER}
    run_app(components, config.to_run_config(), workers_for(config.compute), silent)
    pace = Pace.model_validate_json(Path(os.environ[PACE_FILE]).read_bytes())
    return {FLOWER: pace.wall, SERIAL: pace.thread, SERVER: pace.process}


METHODS: dict[str, Callable[[AuditConfig], Seconds]] = {
    **{row: partial(_plain, row) for row in (BARE, SCRIPT)},
    LOCAL: partial(_local, LOCAL),
    DEFAULT: partial(_local, DEFAULT, attack=""),
    PRIVATE: partial(_local, PRIVATE, attack="", defense="local-dp:epsilon=8"),
    **{row: partial(_training, row) for row in TRAININGS},
    STOCK: _stock_flower,
    FLOWER: _flower,
}


def main(name: str, config: AuditConfig) -> None:
    prepare_process(config.threads)
    print(json.dumps(METHODS[name](config)))


if __name__ == "__main__":
    main(sys.argv[1], AuditConfig.model_validate_json(sys.argv[2]))
