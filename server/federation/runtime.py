"""What a command is handed to work with, what it hands back, and how it says where it stands."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

import psutil
from pydantic import BaseModel

from fedasr.defenses.defense import Update
from fedasr.errors import UnusableUtterance
from fedasr.hardware.machine import Hardware
from fedasr.options.base import Options
from fedasr.planning.plan import Sample
from fedasr.planning.sources import Source
from fedasr.progress import Progress, silent
from fedasr.results.base import Report
from fedasr.storage.files import Say, quiet, write_private
from fedasr.storage.store import Store
from server.federation.uploads import Conditions, Inbox, Upload, Wanted

PROCESS_BYTES = 10**9
"""The libraries take about this much memory."""
_NOT_STORED = (
    "Your own code may read files or settings that the store cannot watch. So this run takes no "
    "update from the store, and leaves none there. If it is stopped, it starts again."
)


class Engine(Protocol):
    """An engine carries tasks to the devices, and their replies to an inbox."""

    def source(self, store: Store) -> Source:
        """Returns where a plan learns about the devices' speech."""

    def hardware(self) -> Hardware:
        """Returns what the devices train on."""

    def run(self, inbox: Inbox) -> None:
        """Deliver or fail every reply that is due."""


def single_update(engine: Engine, conditions: Conditions, sample: Sample) -> Update:
    """W_s - W_g of one device outside of any round. Raises `UnusableUtterance`."""
    engine.run(inbox := Inbox(Wanted(), [Upload(conditions, (sample,))]))
    if inbox.mean is None:
        raise UnusableUtterance(next(iter(inbox.failed.values())).text)
    return inbox.mean.change()


def memory_limit() -> int:
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


@dataclass(frozen=True)
class Runtime:
    engine: Engine
    store: Store
    source: Source
    progress: Progress = silent
    say: Say = quiet


@contextmanager
def runtime_for(
    config: Options,
    engine: Engine,
    progress: Progress = silent,
    say: Say = quiet,
    has_own_code: bool = False,
) -> Iterator[Runtime]:
    """The one place that decides which store a command gets."""
    shared = Store()
    has_own_code = has_own_code or bool(config.plugins)
    if has_own_code:
        say(_NOT_STORED)
    with shared.scratch() if has_own_code else nullcontext(shared) as store:
        yield Runtime(engine, store, engine.source(shared), progress, say)


@dataclass(frozen=True)
class Job:
    """A job is a command whose options are all checked. Nothing has been trained or written yet."""

    run: Callable[[], Sequence[Report]]
    folders: Sequence[Path]
    needs_devices: Callable[[], bool] = lambda: True
    """Not so where the store has every update, and Flower need not be started."""


Prepare = Callable[[Any, Runtime], Job]
"""It checks a command's options, and raises `InputError` before anything is trained."""
# In these variables the launcher names a file for the status, and how many nodes it starts.
STATUS_FILE, NODE_COUNT = "FEDASR_STATUS_FILE", "FEDASR_NODE_COUNT"


class Status(BaseModel):
    """`flwr run` exits with 0 whatever happened, so a run says in a file where it stands."""

    state: Literal["running", "done", "bad input", "failed"] = "running"
    done: int = 0
    due: int = 0
    stage: str = ""
    problems: list[str] = []

    def publish(self) -> None:
        # On a full disk the launcher still has the log, and the audit meets the error itself.
        with suppress(OSError):
            if path := os.environ.get(STATUS_FILE):
                write_private(Path(path), self.model_dump_json())

    @classmethod
    def read(cls, path: Path) -> "Status":
        return cls.model_validate_json(path.read_bytes()) if path.is_file() else cls()
