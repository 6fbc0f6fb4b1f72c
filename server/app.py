"""The Flower ServerApp: `flwr run .` starts here."""

import os
import pkgutil
from contextlib import nullcontext
from functools import partial
from logging import ERROR, INFO

from flwr.app import Context
from flwr.common import log
from flwr.serverapp import Grid, ServerApp

from fedasr.errors import InputError, explain, printable
from fedasr.hardware.machine import prepare_process, usable_cores
from fedasr.options.base import Options
from fedasr.options.studies import from_run_config
from fedasr.report.output import check_inputs_stay
from fedasr.report.render import render
from fedasr.report.terminal import Console
from fedasr.storage.files import occupied
from fedasr.version import check_flower_engine
from server.engines.flower import FlowerEngine
from server.federation.runtime import STATUS_FILE, Prepare, Status, runtime_for

_MOST_THREADS = 16

app = ServerApp()


def report_progress(done: int, due: int, stage: str = "") -> None:
    Status(done=done, due=due, stage=stage).publish()
    if done % max(due // 10, 1) == 0 or done == due:
        log(INFO, "%s: %d of %d", stage, done, due)


@app.main()
def main(grid: Grid, context: Context) -> None:
    try:
        check_flower_engine()
        _serve(grid, from_run_config(context.run_config))
    except Exception as error:
        problems = explain(error) or [f"{type(error).__name__}: {error}"]
        for problem in problems:
            log(ERROR, "%s", printable(problem))
        state = "bad input" if isinstance(error, InputError) else "failed"
        Status.model_validate({"state": state, "problems": problems}).publish()
        # Flower marks a run as failed only if it raises.
        raise
    Status(state="done").publish()


def _serve(grid: Grid, config: Options) -> None:
    # The server reads for all clients, so it does not keep to one client's share of the cores.
    prepare_process(config.threads or min(usable_cores(), _MOST_THREADS))
    engine, say = FlowerEngine(config.clients, grid), partial(log, INFO, "%s")
    # Flower imports the ClientApp on another thread. It has to be done with that before a
    # plug-in's own `clients.py` is let in.
    engine.hardware()
    # The studies are built on this package, so their table is found by its name.
    jobs: dict[str, Prepare] = pkgutil.resolve_name("experiments.api:JOBS")
    with runtime_for(config, engine, report_progress, say) as runtime:
        job = jobs[config.command](config, runtime)
        check_inputs_stay(config)
        # The launcher's process already holds the folder.
        with nullcontext() if STATUS_FILE in os.environ else occupied(config.out, say):
            results = job.run()
    console = Console(width=100)
    with console.capture() as summary:
        for result, folder in zip(results, job.folders, strict=True):
            console.print_page(render(result), folder)
    log(INFO, "\n%s", summary.get())
