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
from collections.abc import Iterator, Mapping, Sequence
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
from fedasr.options.base import ClientSetup, Options
from fedasr.plugins import ROOT, USER_DIRECTORY
from fedasr.progress import Progress
from fedasr.report.output import check_inputs_stay
from fedasr.results.kinds import Result
from fedasr.storage.files import Say, cache_dir, check_output, occupied, write_private
from fedasr.version import VERSION, check_flower_engine
from server.engines.local import LocalEngine
from server.federation import runtime
from server.federation.runtime import Prepare, Status, runtime_for

COMPONENTS = {"serverapp": "server.app:app", "clientapp": "clients.app:app"}
_LOG_LINES_SHOWN = 15
_EXCEPTION = re.compile(r"[\w.]*(Error|Exception): ")
# Ray makes sockets far below this folder, and a socket's path may have 107 bytes.
_LONGEST_SCRATCH_PARENT = 20
# One update gains little from more threads, and each worker holds several copies of the model.
_THREADS_A_WORKER, _BYTES_A_WORKER = 4, 8 * 2**30
_CLUSTER_SECONDS = 120
# Such as HF_HUB_CACHE, TORCH_HOME, TMPDIR and SSL_CERT_FILE.
_NAMES_A_PATH = re.compile(
    r"(HF|HUGGINGFACE|TORCH|XDG|SSL)_\w*(HOME|CACHE|PATH|FILE|DIR)|\w*(TMPDIR|_CA_BUNDLE)"
)


def run_job(prepare: Prepare, config: Options, progress: Progress, say: Say) -> Sequence[Any]:
    """Returns the job's results. Its options are checked here, before any engine starts."""
    with ExitStack() as stack:
        engine = LocalEngine(config.clients)
        local = stack.enter_context(runtime_for(config, engine, progress, say))
        try:
            job = prepare(config, local)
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
        run_app(COMPONENTS, config.to_run_config(), workers_for(config.clients), progress)
        return list(map(Result.load, folders))


@dataclass(frozen=True)
class Workers:
    nodes: int
    count: int
    threads: int
    gpu_share: float = 0.0

    def __str__(self) -> str:
        options = {
            "num-supernodes": self.nodes,
            "client-resources-num-cpus": self.threads,
            "client-resources-num-gpus": self.gpu_share,
        }
        if not on_cluster():
            options["init-args-num-cpus"] = self.count * self.threads
        return " ".join(f"{key}={value}" for key, value in options.items())


def on_cluster() -> bool:
    """Ray takes an empty address as none, and starts on this machine for "local"."""
    return os.environ.get("RAY_ADDRESS", "") not in ("", "local")


def run_app(
    components: Mapping[str, str], config: Mapping[str, Any], workers: Workers, progress: Progress
) -> None:
    """Returns once the ServerApp has published that it is done, and raises otherwise."""
    check_flower_engine()
    if not find_spec("ray"):
        raise InputError(
            "The flower engine needs Ray, which is not installed. Use --engine local, which gives "
            "the same result, or run: pip install 'flwr[simulation]'"
        )
    # The code is installed, so the bundle is only a description.
    app = {"publisher": "fedasr", "components": dict(components), "config": dict(config)}
    project = {"project": {"name": "fedasr", "version": VERSION}, "tool": {"flwr": {"app": app}}}
    with _scratch() as scratch:
        write_private(scratch / "app" / "pyproject.toml", tomli_w.dumps(project))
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


def _supervise(scratch: Path, workers: Workers, progress: Progress) -> Status:
    status_file = scratch / "status.json"
    environment = private_environment(scratch) | {
        runtime.STATUS_FILE: str(status_file),
        runtime.NODE_COUNT: str(workers.nodes),
        "OMP_NUM_THREADS": str(workers.threads),
    }
    command = [sys.executable, "-m", "experiments.launcher.supervisor", str(scratch), str(workers)]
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


def workers_for(setup: ClientSetup) -> Workers:
    """Flower would run fewer workers than asked without a word, so that is refused here."""
    workers = _on_the_cluster(setup) if on_cluster() else _on_this_machine(setup)
    if workers.count > _most_workers():
        raise InputError(
            f"Flower drives at most {_most_workers()} workers from this machine, and --workers is "
            f"{workers.count}. Lower it, and raise --threads."
        )
    return workers


def _on_this_machine(setup: ClientSetup) -> Workers:
    cores, share = usable_cores(), 0.0
    by_cores = cores // (setup.threads or _THREADS_A_WORKER)
    workers = max(min(by_cores, psutil.virtual_memory().available // _BYTES_A_WORKER), 1)
    if detect_hardware(setup.precision, setup.device).device == "cuda":
        share, gpus = setup.gpu_share, torch.cuda.device_count()
        workers = int(gpus / share)
        _refuse_more(setup, workers, f"{counted(gpus, 'GPU')} at --gpu-share {share:g}")
    workers = setup.workers or min(workers, _most_workers())
    # A spare node keeps the workers busy while a reply travels and the next task does.
    return Workers(workers + 1, workers, setup.threads or max(cores // workers, 1), share)


def _on_the_cluster(setup: ClientSetup) -> Workers:
    machines, threads = _cluster_machines(), setup.threads or 2
    has_gpu = any(gpus for _, gpus in machines)
    if setup.device == "cuda" and not has_gpu:
        raise InputError("device is 'cuda', but the Ray cluster has no GPU. Use cpu or auto.")
    share = setup.gpu_share if has_gpu and setup.device != "cpu" else 0.0
    room = sum(
        int(min(cpus // threads, int(gpus / share) if share else cpus)) for cpus, gpus in machines
    )
    options = f"--threads {threads}" + (f" and --gpu-share {share:g}" if share else "")
    _refuse_more(setup, room, f"the Ray cluster at {options}")
    workers = setup.workers or min(room, _most_workers())
    # Flower fills a cluster with workers, so where there is room a spare node would be one more.
    return Workers(workers + (workers == room), workers, threads, share)


def _refuse_more(setup: ClientSetup, room: int, place: str) -> None:
    if (asked := setup.workers or 1) > room:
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
    modules = [ROOT, *(Path(entry).absolute() for entry in sys.path)]
    unproxied = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    # Flower runs in the scratch folder, which is also its home.
    paths = {k: v for k, v in os.environ.items() if v and _NAMES_A_PATH.fullmatch(k)}
    paths["HF_HOME"] = HF_HOME
    return {
        # On a busy machine, Ray's workers would starve at nice 15, and waiting threads would spin.
        "RAY_worker_niceness": "0",
        "OMP_WAIT_POLICY": "PASSIVE",
        "RAY_TMPDIR": str(scratch),
        "XDG_CACHE_HOME": str(Path.home() / ".cache"),
        **os.environ,
        **{name: str(Path(path).expanduser().absolute()) for name, path in paths.items()},
        **({} if on_cluster() else {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}),
        "HOME": str(scratch),
        "FLWR_HOME": str(scratch / "flwr"),
        # These two, like HF_HOME and XDG_CACHE_HOME, would otherwise move with the home directory.
        "FEDASR_CACHE": str(cache_dir()),
        "PYTHONUSERBASE": site.getuserbase(),
        "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ.get("PATH", os.defpath),
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(map(str, modules))),
        "PYTHONUNBUFFERED": "1",
        USER_DIRECTORY: str(Path.cwd()),
        "no_proxy": f"{unproxied},127.0.0.1" if unproxied else "127.0.0.1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_TELEMETRY_ENABLED": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
    }
