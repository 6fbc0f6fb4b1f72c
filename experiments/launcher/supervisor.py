"""A process that runs a SuperLink and `flwr run`, and takes all of them with it when it ends.

It ends when its standard input closes, so nothing is left even if its parent gets SIGKILL.
Arguments: a scratch folder with the app in `app/`, and the federation config.
"""

import ctypes
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_ATTEMPTS, _START_SECONDS = 3, 120


def main(scratch: Path, federation: str) -> None:
    if sys.platform == "linux":
        # Ray and the SuperLink detach their children. Orphans now come here instead of to init.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    parent, released = os.getppid(), threading.Event()

    def await_release() -> None:
        os.read(sys.stdin.fileno(), 1)
        released.set()

    threading.Thread(target=await_release, daemon=True).start()
    try:
        if (port := start_superlink(released)) is not None:
            home = Path(os.environ["FLWR_HOME"])
            home.mkdir(exist_ok=True)
            connection = f'[superlink.own]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
            (home / "config.toml").write_text(f'[superlink]\ndefault = "own"\n{connection}')
            options = ["--federation-config", federation, "--stream"]
            run = _start("flwr", "run", str(scratch / "app"), "own", *options)
            while run.poll() is None and not released.wait(0.1):
                pass
    finally:
        end_descendants(psutil.Process())
        if os.getppid() != parent:
            shutil.rmtree(scratch, ignore_errors=True)


def start_superlink(released: threading.Event) -> int | None:
    """Returns its port. Another program can take a free port first, so it gets several tries."""
    for _ in range(_ATTEMPTS):
        port = free_port()
        link = _start(
            *("flower-superlink", "--insecure", "--simulation", "--isolation", "subprocess"),
            *("--host", "127.0.0.1", "--port", str(port)),
            *("--control-api-address", f"127.0.0.1:{free_port()}"),
        )
        deadline = time.monotonic() + _START_SECONDS
        while link.poll() is None and time.monotonic() < deadline:
            if released.wait(0.1):
                return None
            if listens(link.pid, port):
                return port
        end_descendants(psutil.Process())
    return None


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def listens(pid: int, port: int) -> bool:
    with suppress(psutil.Error):
        sockets = psutil.Process(pid).net_connections("tcp")
        return any(s.status == psutil.CONN_LISTEN and s.laddr[1] == port for s in sockets)
    return False


def end_descendants(ancestor: psutil.Process) -> None:
    """Kills them until none is left, as one may be starting another just now."""
    while descendants := ancestor.children(recursive=True):
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(descendants, timeout=2)


def _start(*command: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen(command, stdin=subprocess.DEVNULL)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
