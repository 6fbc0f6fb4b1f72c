"""A device's privacy ledger: one for all specs, which outlives the process and the run."""

import os
import sys
from pathlib import Path

import platformdirs
from flwr.app import ConfigRecord, Context
from pydantic import BaseModel, ValidationError

from fedasr.defenses.after_training import LocalDp
from fedasr.errors import Refusal, counted
from fedasr.storage.digests import digest
from fedasr.storage.files import lock_in, write_private

FOLDER_KEY = "fedasr-budget"
"""In a node's config: the folder in which it keeps the ledger."""
CAP_KEY = "fedasr-epsilon"
"""In a node's config: the most that it may spend in all, at a delta of 1e-5."""
_STATE, _FILE = "fedasr-ledger", "ledger.json"
_SPEC_FOLDER = "[0-9a-f]" * 16


class Ledger(BaseModel):
    """A ledger holds a device's budget, in squares of Gaussian DP's mu: those add up over specs."""

    cap: float
    """The whole guarantee of the device's first spec."""
    spent: list[float]


def spend(privacy: LocalDp, context: Context, *, dry_run: bool = False) -> None:
    """Pays for one update, or raises. Call it before the server can learn from the update."""
    if (folder := own_folder(context)) is None:
        stored = context.state.config_records.get(_STATE, ConfigRecord()).get("json")
        ledger = Ledger.model_validate_json(str(stored)) if stored else _opened(privacy, [])
        paid = _charged(ledger, privacy, context)
        if not dry_run:
            context.state[_STATE] = ConfigRecord({"json": paid})
        return
    try:
        with lock_in(folder, "ledger"):
            if (path := folder / _FILE).exists():
                ledger = Ledger.model_validate_json(path.read_bytes())
            else:
                ledger = _opened(privacy, list(folder.glob(f"**/{_SPEC_FOLDER}/1")))
            paid = _charged(ledger, privacy, context)
            if not dry_run:
                write_private(path, paid)
                with path.open("ab") as file:
                    os.fsync(file.fileno())
    except OSError as error:
        raise Refusal(
            f"the budget cannot be kept ({error.strerror}). Give the node a folder for it with "
            f"--node-config \"{FOLDER_KEY}='DIR'\""
        ) from error
    except ValidationError as error:
        raise Refusal(f"the device's {_FILE} is damaged") from error


def _charged(ledger: Ledger, privacy: LocalDp, context: Context) -> str:
    cap = ledger.cap
    if CAP_KEY in context.node_config:
        try:
            cap = _whole(LocalDp.model_validate({"epsilon": context.node_config[CAP_KEY]}))
        except ValidationError as error:
            raise Refusal(f"{CAP_KEY} in the node's config is no epsilon") from error
    spent = [*ledger.spent, _whole(privacy) / privacy.updates]
    if not sum(spent) <= cap * (1 + 1e-9):
        raise Refusal(
            f"epsilon was spent on {counted(len(ledger.spent), 'update')}, and the rest does not "
            f"pay for this one. Only {CAP_KEY} in the node's config raises the cap"
        )
    return Ledger(cap=ledger.cap, spent=spent).model_dump_json()


def _opened(privacy: LocalDp, first_files: list[Path]) -> Ledger:
    """Release 0.2.0 kept an empty file for each update, in a folder named by the spec's digest.

    A digest does not tell what another spec cost, so that counts as one whole guarantee.
    """
    whole, spent = _whole(privacy), []
    for folder in (file.parent for file in first_files):
        if folder.name == digest(type(privacy).__name__, privacy.model_dump())[:16]:
            spent += [whole / privacy.updates for _ in folder.iterdir()]
        else:
            spent.append(whole)
    return Ledger(cap=whole, spent=spent)


def _whole(privacy: LocalDp) -> float:
    return privacy.guarantee.separation**2


def own_folder(context: Context) -> Path | None:
    """`None` for a simulated node, which exists for one run only.

    Neither the run's id nor the node's is in the name, as the server hands those out.
    """
    if chosen := context.node_config.get(FOLDER_KEY):
        return Path(str(chosen)).expanduser()
    return platformdirs.user_state_path("fedasr") / "budgets" if is_supernode() else None


def is_supernode() -> bool:
    # Flower tells a SuperNode's ClientApp by the same sign.
    return Path(sys.argv[0]).stem == "flwr-clientapp"
