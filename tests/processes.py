"""Real processes for the tests that need them."""

import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from experiments.launcher.launch import private_environment
from experiments.launcher.supervisor import free_port, listens

PATIENCE = 400


def flags(options):
    return [word for key, v in options.items() for word in (f"--{key.replace('_', '-')}", str(v))]


def start_fedasr(command, options, **popen):
    return subprocess.Popen(
        [Path(sys.executable).with_name("fedasr"), command, *flags(options)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        # A test run in a shell's background would pass on that Ctrl-C is ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **popen,
    )


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def alive(processes):
    def runs(process):
        with suppress(psutil.Error):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    return list(filter(runs, processes))


class Services:
    """Flower's and Ray's own programs, kept on this machine."""

    def __init__(self, scratch):
        self.scratch, self.environment, self.started = scratch, private_environment(scratch), []

    def start(self, *command):
        with (self.scratch / f"{len(self.started)}.log").open("wb") as log:
            options = {"stdout": log, "stderr": log, "cwd": self.scratch, "env": self.environment}
            self.started.append(subprocess.Popen(list(map(str, command)), **options))
        return self.started[-1]

    def superlink(self, *options):
        port = free_port()
        address = ("--host", "127.0.0.1", "--port", port)
        control = ("--control-api-address", f"127.0.0.1:{free_port()}")
        link = self.start("flower-superlink", "--insecure", *address, *control, *options)
        wait_for(lambda: listens(link.pid, port) or link.poll() is not None)
        assert link.poll() is None, (self.scratch / "0.log").read_text()
        home = Path(self.environment["FLWR_HOME"])
        home.mkdir(exist_ok=True)
        connection = f'[superlink.own]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
        (home / "config.toml").write_text(f'[superlink]\ndefault = "own"\n{connection}')
        return port

    def flwr_run(self, app, config, *options):
        def literal(value):
            return str(value).lower() if isinstance(value, int) else f"'{value}'"

        pairs = " ".join(f"{key.replace('_', '-')}={literal(v)}" for key, v in config.items())
        command = ["flwr", "run", ".", "-c", pairs, "--stream", *options]
        done = subprocess.run(
            command, cwd=app, env=self.environment, capture_output=True, text=True, timeout=PATIENCE
        )
        return done.stdout + done.stderr


@contextmanager
def services():
    # Not under pytest's folder, whose path is too long for Ray's sockets.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        running = Services(Path(scratch))
        try:
            yield running
        finally:
            roots = [psutil.Process(p.pid) for p in running.started if p.poll() is None]
            family = [p for root in roots for p in (root, *root.children(recursive=True))]
            for process in family:
                with suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(family, timeout=2)
