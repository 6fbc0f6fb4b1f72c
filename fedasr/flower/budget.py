"""How many private updates a device has sent. The count outlives the process and the run."""

import os
import sys
from pathlib import Path

import platformdirs
from flwr.app import Context, MetricRecord

from fedasr.defenses.privacy import LocalDp
from fedasr.errors import UnusableUtterance, counted
from fedasr.storage.digests import digest

FOLDER_KEY = "fedasr-budget"
"""In a node's config: the folder in which it keeps the count."""
_STATE = "fedasr-defense"


def spend(privacy: LocalDp, context: Context) -> None:
    """Takes one update from the budget, or raises. Call it before the update leaves."""
    spent = f"epsilon was spent on {counted(privacy.updates, 'update')}"
    if folder := _folder(context):
        # Neither the run's id nor the node's is in the name, as the server hands those out.
        folder /= digest(type(privacy).__name__, privacy.model_dump())[:16]
        try:
            is_granted = _claim(folder, privacy.updates)
        except OSError as error:
            raise UnusableUtterance(
                f"the budget cannot be kept ({error.strerror}). Give the node a folder for it with "
                f"--node-config \"{FOLDER_KEY}='DIR'\""
            ) from error
        if not is_granted:
            raise UnusableUtterance(f"{spent}, as this device's own record shows")
        return
    sent = context.state.metric_records.get(_STATE, MetricRecord({"updates": 0}))["updates"]
    if not isinstance(sent, int) or sent >= privacy.updates:
        raise UnusableUtterance(f"{spent}. Raise updates= in the spec")
    context.state[_STATE] = MetricRecord({"updates": sent + 1})


def _folder(context: Context) -> Path | None:
    """`None` for a simulated node, which exists for one run only."""
    if chosen := context.node_config.get(FOLDER_KEY):
        return Path(str(chosen)).expanduser()
    # Flower tells a SuperNode's ClientApp by the same sign.
    if Path(sys.argv[0]).stem == "flwr-clientapp":
        return platformdirs.user_state_path("fedasr") / "budgets" / digest(context.node_config)[:16]
    return None


def _claim(folder: Path, updates: int) -> bool:
    """An empty file for each update. Making one is atomic, and it has no content to damage."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for number in range(1, updates + 1):
        try:
            with (folder / str(number)).open("x") as file:
                os.fsync(file.fileno())
        except FileExistsError:
            continue
        return True
    return False
