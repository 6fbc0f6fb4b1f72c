"""What `flwr run` lacks: a true outcome, progress, and no process left behind."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from experiments.flower.environment import private_environment
from fedasr import __version__
from fedasr.config import AuditConfig
from fedasr.errors import AuditError, InputError
from fedasr.result import Result
from server.status import STATUS_FILE, Progress, Status

COMPONENTS = {"serverapp": "server.app:app", "clientapp": "clients.app:app"}

_LOG_LINES_SHOWN = 15
# Ray makes sockets far below this folder, and a socket's path may have 107 bytes.
_LONGEST_SCRATCH_PARENT = 20


@dataclass(frozen=True)
class Federation:
    nodes: int
    workers: int
    threads: int
    gpu_share: float = 0.0

    def __str__(self) -> str:
        """As `flwr run --federation-config` takes it."""
        options = {
            "num-supernodes": self.nodes,
            "client-resources-num-cpus": self.threads,
            "client-resources-num-gpus": self.gpu_share,
        }
        if not on_cluster():
            options["init-args-num-cpus"] = self.workers * self.threads
        return " ".join(f"{key}={value}" for key, value in options.items())


def on_cluster() -> bool:
    return "RAY_ADDRESS" in os.environ


def run_audits(config: AuditConfig, federation: Federation, progress: Progress) -> list[Result]:
    """A result for each attribute."""
    run_app(COMPONENTS, config.to_run_config(), federation, progress)
    return [Result.load(audit.out) for audit in config.by_attribute()]


def run_app(
    components: Mapping[str, str],
    run_config: Mapping[str, object],
    federation: Federation,
    progress: Progress,
) -> None:
    """Returns once the ServerApp has published that it is done, and raises otherwise."""
    parent = None if len(tempfile.gettempdir()) <= _LONGEST_SCRATCH_PARENT else "/tmp"
    with tempfile.TemporaryDirectory(prefix="fedasr-", dir=parent) as name:
        scratch = Path(name)
        _write_app(scratch / "app", components, run_config)
        status = _supervise(scratch, federation, progress)
        if status.state == "bad input":
            raise InputError(*status.problems)
        if status.state == "failed":
            raise AuditError("\n".join(status.problems))
        if status.state != "done":
            lines = (scratch / "log").read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:]
            raise AuditError(
                "Flower stopped before the end. Finished updates are stored, so the same command "
                "resumes. Its log ends with:\n" + "\n".join(lines)
            )


def _write_app(folder: Path, components: Mapping[str, str], config: Mapping[str, object]) -> None:
    """The code is installed, so the bundle is only a description."""
    app = {"publisher": "fedasr", "components": dict(components), "config": dict(config)}
    project = {
        "project": {"name": "fedasr", "version": __version__},
        "tool": {"flwr": {"app": app}},
    }
    folder.mkdir()
    (folder / "pyproject.toml").write_text(tomli_w.dumps(project), encoding="utf-8")


def _supervise(scratch: Path, federation: Federation, progress: Progress) -> Status:
    status_file = scratch / "status.json"
    environment = private_environment(scratch) | {
        STATUS_FILE: str(status_file),
        "OMP_NUM_THREADS": str(federation.threads),
    }
    command = [sys.executable, "-m", "experiments.flower.supervisor", str(scratch), str(federation)]
    with (scratch / "log").open("wb") as log:
        supervisor = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            cwd=scratch,
            env=environment,
            start_new_session=True,
        )
    try:
        shown = Status()
        while supervisor.poll() is None and (status := Status.read(status_file)).state == "running":
            if status != shown:
                progress(status.done, status.due)
                shown = status
            time.sleep(0.05)
    finally:
        # This closes its input, at which it ends all that it started.
        supervisor.communicate()
    return Status.read(status_file)
