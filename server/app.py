"""The Flower ServerApp: `flwr run .` starts here."""

import os
from contextlib import nullcontext
from functools import partial
from logging import ERROR, INFO

from flwr.app import Context
from flwr.common import log
from flwr.serverapp import Grid, ServerApp

from fedasr.errors import InputError, explain
from fedasr.flower.engine_version import check_flower_engine
from fedasr.hardware.machine import prepare_process, usable_cores
from fedasr.options.audit import AuditConfig
from fedasr.progress import Progress
from fedasr.report.terminal import plain_console, print_overview, print_result
from fedasr.storage.files import occupied
from server.audit import run_audit
from server.flower_engine import FlowerEngine
from server.request import Request, prepare_request
from server.status import STATUS_FILE, Status

_MOST_THREADS = 16


def server_app(progress: Progress) -> ServerApp:
    made = ServerApp()
    made.main()(partial(_main, progress=progress))
    return made


def _main(grid: Grid, context: Context, progress: Progress) -> None:
    try:
        check_flower_engine()
        _serve(grid, AuditConfig.from_run_config(context.run_config), progress)
    except Exception as error:
        problems = explain(error) or [f"{type(error).__name__}: {error}"]
        for problem in problems:
            log(ERROR, "%s", problem)
        state = "bad input" if isinstance(error, InputError) else "failed"
        Status.model_validate({"state": state, "problems": problems}).publish()
        # Flower marks a run as failed only if it raises.
        raise
    Status(state="done").publish()


def _serve(grid: Grid, config: AuditConfig, progress: Progress) -> None:
    # The server reads for all clients, so it does not keep to one client's share of the cores.
    prepare_process(config.threads or min(usable_cores(), _MOST_THREADS))
    engine = FlowerEngine(config, grid)
    # Flower imports the ClientApp on another thread. It has to be done with that before a
    # plug-in's own `clients.py` is let in.
    engine.hardware()
    request = prepare_request(config, engine.source())
    # The launcher's process already holds the folder.
    is_launched = STATUS_FILE in os.environ
    with nullcontext() if is_launched else occupied(config.out, partial(log, INFO, "%s")):
        _audit(request, engine, progress)


def _audit(request: Request, engine: FlowerEngine, progress: Progress) -> None:
    results, console = [], plain_console(width=100)
    for audit in request.audits:
        results.append(run_audit(audit, engine, progress))
        with console.capture() as summary:
            print_result(results[-1], audit.config.out, console)
        log(INFO, "\n%s", summary.get())
    if overview := request.overview(results):
        with console.capture() as summary:
            print_overview(overview, request.config.out, console)
        log(INFO, "\n%s", summary.get())


def _progress(done: int, due: int, stage: str = "") -> None:
    Status(done=done, due=due, stage=stage).publish()
    if done % max(due // 10, 1) == 0 or done == due:
        log(INFO, "%s: %d of %d", stage, done, due)


app = server_app(_progress)
