"""The Flower ServerApp: `flwr run .` starts here."""

from logging import ERROR, INFO

from flwr.app import Context
from flwr.common import log
from flwr.serverapp import Grid, ServerApp

from fedasr.config import AuditConfig
from fedasr.errors import InputError, explain
from fedasr.report.terminal import plain_console, print_overview, print_result
from fedasr.training.hardware import prepare_process, usable_cores
from server.audit import run_audit
from server.flower_engine import FlowerEngine
from server.request import prepare_request
from server.status import Status

_MOST_THREADS = 16

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    try:
        _audit(grid, AuditConfig.from_run_config(context.run_config))
    except Exception as error:
        problems = explain(error) or [f"{type(error).__name__}: {error}"]
        for problem in problems:
            log(ERROR, "%s", problem)
        state = "bad input" if isinstance(error, InputError) else "failed"
        Status.model_validate({"state": state, "problems": problems}).publish()
        # Flower marks a run as failed only if it raises.
        raise
    Status(state="done").publish()


def _audit(grid: Grid, config: AuditConfig) -> None:
    # The server reads for all clients, so it does not keep to one client's share of the cores.
    prepare_process(config.threads or min(usable_cores(), _MOST_THREADS))
    engine, console = FlowerEngine(config, grid), plain_console(width=100)
    # Flower imports the ClientApp on another thread. It has to be done with that before a
    # plug-in's own `clients.py` is let in.
    engine.hardware()
    request, results = prepare_request(config, engine.source()), []
    for audit in request.audits:
        results.append(run_audit(audit, engine, _progress))
        with console.capture() as summary:
            print_result(results[-1], audit.config.out, console)
        log(INFO, "\n%s", summary.get())
    if overview := request.overview(results):
        with console.capture() as summary:
            print_overview(overview, config.out, console)
        log(INFO, "\n%s", summary.get())


def _progress(done: int, due: int, stage: str = "") -> None:
    Status(done=done, due=due, stage=stage).publish()
    if done % max(due // 10, 1) == 0 or done == due:
        log(INFO, "%s: %d of %d", stage, done, due)
