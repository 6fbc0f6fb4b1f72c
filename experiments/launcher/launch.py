"""Running a job on an engine. It adds what `flwr run` lacks: an outcome, progress and cleanup."""

import json
import os
import re
import site
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil
import tomli_w
import torch
from huggingface_hub.constants import HF_HOME

from fedasr.errors import AuditError, InputError, Problems, counted
from fedasr.hardware.machine import detect_hardware, trim_freed_memory, usable_cores
from fedasr.options.base import Compute, Options
from fedasr.plugins import ROOT, USER_DIRECTORY
from fedasr.progress import Progress
from fedasr.report.output import check_inputs_stay
from fedasr.results.kinds import Result
from fedasr.storage.files import Say, cache_dir, check_output, occupied
from fedasr.version import VERSION, check_flower_engine
from server.engines.local import LocalEngine
from server.federation.runtime import (
    JOB_TABLE,
    NODE_COUNT,
    STATUS_FILE,
    Job,
    Runtime,
    Status,
    runtime_for,
)


def run_job(
    prepare: Callable[[Any, Runtime], Job], config: Options, progress: Progress, say: Say
) -> Sequence[Any]:
    """Returns the job's results. Its options are checked here, before any engine starts."""
    with ExitStack() as stack:
        runtime = stack.enter_context(
            runtime_for(config, LocalEngine(config.clients), progress, say)
        )
        try:
            job = prepare(config, runtime)
        except InputError as error:
            # `occupied` would refuse the folder only once these problems are mended.
            problems = Problems(error.problems)
            with problems.gather():
                check_output(config.out)
            problems.raise_any()
        check_inputs_stay(config)
        for folder in sorted({config.out, *job.folders}):
            stack.enter_context(occupied(folder, say))
        # This machine's hardware says nothing of a cluster's, and it is part of each key.
        if config.engine == "local" or not (on_cluster() or job.needs_devices()):
            return job.run()
        folders = job.folders
        del job
        trim_freed_memory()
        run_app(COMPONENTS, config.to_run_config(), workers_for(config.compute), progress)
        return list(map(Result.load, folders))


COMPONENTS = {"serverapp": "server.app:app", "clientapp": "clients.app:app"}

_LOG_LINES_SHOWN = 15
_EXCEPTION = re.compile(r"[\w.]*(Error|Exception): ")
# Ray makes sockets far below this folder, and a socket's path may have 107 bytes.
_LONGEST_SCRATCH_PARENT = 20


@dataclass(frozen=True)
class Workers:
    nodes: int
    count: int
    threads: int
    gpu_share: float = 0.0

    def __str__(self) -> str:
        """Returns the text that `flwr run --federation-config` takes."""
        options = {
            "num-supernodes": self.nodes,
            "client-resources-num-cpus": self.threads,
            "client-resources-num-gpus": self.gpu_share,
        }
        if not on_cluster():
            options["init-args-num-cpus"] = self.count * self.threads
        return " ".join(f"{key}={value}" for key, value in options.items())


def on_cluster() -> bool:
    return "RAY_ADDRESS" in os.environ


def run_app(
    components: Mapping[str, str],
    run_config: Mapping[str, object],
    workers: Workers,
    progress: Progress,
) -> None:
    """Returns once the ServerApp has published that it is done, and raises otherwise."""
    check_flower_engine()
    if not find_spec("ray"):
        raise InputError(
            "The flower engine needs Ray, which is not installed. Use --engine local, which gives "
            "the same result, or run: pip install 'flwr[simulation]'"
        )
    with _scratch() as scratch:
        _write_app(scratch / "app", components, run_config)
        status = _supervise(scratch, workers, progress)
        if status.state == "bad input":
            raise InputError(*status.problems)
        if status.state == "failed":
            raise AuditError("\n".join(status.problems))
        if status.state != "done":
            lines = (scratch / "log").read_text(errors="replace").splitlines()
            # Flower ends with pages of its own tracebacks, and the cause comes before them.
            causes = dict.fromkeys(filter(_EXCEPTION.match, lines))
            shown = list(causes)[:_LOG_LINES_SHOWN] or lines[-_LOG_LINES_SHOWN:]
            raise AuditError(
                "Flower stopped before the end. Finished updates are stored, so the same command "
                "resumes. Its log says:\n" + "\n".join(shown)
            )


@contextmanager
def _scratch() -> Iterator[Path]:
    folders = (tempfile.gettempdir(), "/tmp", "/var/tmp")
    short = (f for f in folders if len(f) <= _LONGEST_SCRATCH_PARENT and os.access(f, os.W_OK))
    if (parent := next(short, None)) is None:
        raise InputError(
            f"Ray needs a temporary folder whose path has at most {_LONGEST_SCRATCH_PARENT} "
            "characters. Set TMPDIR to one, or use --engine local."
        )
    with tempfile.TemporaryDirectory(prefix="fedasr-", dir=parent) as name:
        yield Path(name)


def _write_app(folder: Path, components: Mapping[str, str], config: Mapping[str, object]) -> None:
    """The code is installed, so the bundle is only a description."""
    app = {"publisher": "fedasr", "components": dict(components), "config": dict(config)}
    project = {
        "project": {"name": "fedasr", "version": VERSION},
        "tool": {"flwr": {"app": app}},
    }
    folder.mkdir()
    (folder / "pyproject.toml").write_text(tomli_w.dumps(project), encoding="utf-8")


def _supervise(scratch: Path, workers: Workers, progress: Progress) -> Status:
    status_file = scratch / "status.json"
    environment = private_environment(scratch) | {
        STATUS_FILE: str(status_file),
        JOB_TABLE: "experiments.api:JOBS",
        NODE_COUNT: str(workers.nodes),
        "OMP_NUM_THREADS": str(workers.threads),
    }
    supervisor_module = "experiments.launcher.supervisor"
    command = [sys.executable, "-m", supervisor_module, str(scratch), str(workers)]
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
                progress(status.done, status.due, status.stage)
                shown = status
            time.sleep(0.05)
    finally:
        # This closes its input, at which it ends all that it started.
        supervisor.communicate()
    return Status.read(status_file)


# One update gains little from more threads, and each worker holds several copies of the model.
_THREADS_A_WORKER, _BYTES_A_WORKER = 4, 8 * 2**30
_CLUSTER_SECONDS = 120


def workers_for(compute: Compute) -> Workers:
    """Flower would run fewer workers than asked without a word, so that is refused here."""
    workers = _on_the_cluster(compute) if on_cluster() else _on_this_machine(compute)
    if workers.count > _most_workers():
        raise InputError(
            f"Flower drives at most {_most_workers()} workers from this machine, and --workers is "
            f"{workers.count}. Lower it, and raise --threads."
        )
    return workers


def _on_this_machine(compute: Compute) -> Workers:
    cores, share = usable_cores(), 0.0
    by_cores = cores // (compute.threads or _THREADS_A_WORKER)
    workers = max(min(by_cores, psutil.virtual_memory().available // _BYTES_A_WORKER), 1)
    if detect_hardware(compute.precision, compute.device).device == "cuda":
        share, gpus = compute.gpu_share, torch.cuda.device_count()
        workers = int(gpus / share)
        _refuse_more(compute, workers, f"{counted(gpus, 'GPU')} at --gpu-share {share:g}")
    workers = compute.workers or min(workers, _most_workers())
    # A spare node keeps the workers busy while a reply travels and the next task does.
    return Workers(workers + 1, workers, compute.threads or max(cores // workers, 1), share)


def _on_the_cluster(compute: Compute) -> Workers:
    machines, threads = _cluster_machines(), compute.threads or 2
    has_gpu = any(gpus for _, gpus in machines)
    if compute.device == "cuda" and not has_gpu:
        raise InputError("device is 'cuda', but the Ray cluster has no GPU. Use cpu or auto.")
    share = compute.gpu_share if has_gpu and compute.device != "cpu" else 0.0
    room = sum(
        int(min(cpus // threads, int(gpus / share) if share else cpus)) for cpus, gpus in machines
    )
    options = f"--threads {threads}" + (f" and --gpu-share {share:g}" if share else "")
    _refuse_more(compute, room, f"the Ray cluster at {options}")
    workers = compute.workers or min(room, _most_workers())
    # Flower fills a cluster with workers, so where there is room a spare node would be one more.
    return Workers(workers + (workers == room), workers, threads, share)


def _refuse_more(compute: Compute, room: int, place: str) -> None:
    if (asked := compute.workers or 1) > room:
        raise InputError(
            f"There is room for {counted(room, 'worker')} on {place}, and not for {asked}. "
            "Lower --workers, or what each one takes."
        )


def _most_workers() -> int:
    """Flower gives each worker a thread from a pool of Python's default size."""
    return min(32, (os.cpu_count() or 1) + 4)


def _cluster_machines() -> Sequence[tuple[float, float]]:
    """The CPUs and GPUs of each. Ray is asked from a process that keeps it off the user's home."""
    command = [sys.executable, "-m", "experiments.launcher.cluster"]
    with _scratch() as scratch:
        try:
            answer = subprocess.check_output(
                command,
                stderr=subprocess.DEVNULL,
                cwd=scratch,
                env=private_environment(scratch),
                timeout=_CLUSTER_SECONDS,
            )
        except subprocess.SubprocessError:
            address = os.environ["RAY_ADDRESS"]
            raise InputError(f"No Ray cluster answers at RAY_ADDRESS, {address}.") from None
    return json.loads(answer.splitlines()[-1])


def private_environment(scratch: Path) -> dict[str, str]:
    """It keeps Flower and Ray on this machine, and out of the user's home."""
    # Ray asks the cloud metadata addresses at its start, even with usage statistics off, unless
    # it finds this file in the home directory.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    inherited = dict(os.environ)
    loopback = {} if "RAY_ADDRESS" in inherited else {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    modules = [ROOT, *(Path(entry).absolute() for entry in sys.path)]
    # On a busy machine, Ray's workers would starve at nice 15, and waiting threads would spin.
    fair_share = {"RAY_worker_niceness": "0", "OMP_WAIT_POLICY": "PASSIVE"}
    return (
        fair_share
        | inherited
        | loopback
        | {
            "HOME": str(scratch),
            "FLWR_HOME": str(scratch / "flwr"),
            "RAY_TMPDIR": inherited.get("RAY_TMPDIR", str(scratch)),
            # These four would otherwise move with the home directory.
            "FEDASR_CACHE": str(cache_dir()),
            "HF_HOME": HF_HOME,
            "PYTHONUSERBASE": site.getuserbase(),
            "XDG_CACHE_HOME": inherited.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
            "PATH": os.pathsep.join(
                [sysconfig.get_path("scripts"), inherited.get("PATH", os.defpath)]
            ),
            "PYTHONPATH": os.pathsep.join(dict.fromkeys(map(str, modules))),
            "PYTHONUNBUFFERED": "1",
            USER_DIRECTORY: str(Path.cwd()),
            "no_proxy": ",".join(
                filter(None, [inherited.get("no_proxy") or inherited.get("NO_PROXY"), "127.0.0.1"])
            ),
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_TELEMETRY_ENABLED": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
        }
    )
