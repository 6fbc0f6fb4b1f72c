"""How a run says where it stands. `flwr run` exits with 0 whatever happened, so a file does."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from fedasr.storage.files import write_private

STATUS_FILE = "FEDASR_STATUS_FILE"
"""The environment variable that names the file."""
NODE_COUNT = "FEDASR_NODE_COUNT"
"""The one in which the launcher says how many nodes it starts."""
JOB_TABLE = "FEDASR_JOB_TABLE"
"""The one in which it names its table of commands, as MODULE:NAME."""


class Status(BaseModel):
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
