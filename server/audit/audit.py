"""One audit in its three stages: simulate, evaluate, render."""

from dataclasses import replace
from pathlib import Path

from fedasr.report.output import write_report
from fedasr.results.findings import Findings, Stopped
from server.audit.listener import StoppedByGuard
from server.audit.preparation import Audit
from server.audit.simulation import simulate
from server.evaluation import evaluate
from server.federation.runtime import Runtime
from server.questions.question import Answer


def answer_audit(audit: Audit, runtime: Runtime, with_ceiling: bool = True) -> Answer:
    capture, truth = simulate(audit, runtime, with_ceiling)
    hardware = runtime.engine.hardware()
    question = replace(audit.question, hardware=hardware.nearest(hardware.precision))
    return evaluate(capture, truth, question, runtime.progress)


def written(answer: Answer, folder: Path) -> Findings:
    predictions = answer.predictions.to_csv().encode()
    return write_report(folder, answer.result, {"predictions.csv": predictions, **answer.files})


def run_audit(audit: Audit, runtime: Runtime) -> Findings:
    return written(answer_audit(audit, runtime), audit.config.out)


def run_or_stop(audit: Audit, runtime: Runtime) -> Findings | Stopped:
    """As `run_audit`, but it is a result too if the devices' guard stops the server."""
    try:
        return run_audit(audit, runtime)
    except StoppedByGuard as stop:
        result = Stopped(
            server=audit.server.name,
            reason=str(stop),
            config=audit.config.record(),
            command=audit.config.command_line(),
        )
        return write_report(audit.config.out, result)
