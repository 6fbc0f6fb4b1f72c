"""What a device keeps in its own folder: its ledger, its certificate, and its place in a round."""

import secrets
import sys
from pathlib import Path

import platformdirs
from flwr.app import ConfigRecord, Context
from pydantic import ValidationError

from fedasr.defenses.after_training import LocalDp
from fedasr.defenses.enrollment import DEVICE, Credentials
from fedasr.defenses.guarantee import Guarantee
from fedasr.defenses.ledger import DELTA, FILE, Ledger, old_counts
from fedasr.errors import InputError, Refusal
from fedasr.storage.digests import digest
from fedasr.storage.files import lock_in, write_private

FOLDER_KEY = "fedasr-budget"
"""In a node's config: its folder."""
CAP_KEY = "fedasr-epsilon"
"""In a node's config: the most that it may spend in all."""
_STATE = "fedasr-ledger"
_SUPERNODE = "flwr.supernode.runtime.run_clientapp"


def own_folder(context: Context) -> Path | None:
    """Returns `None` for a simulated node, which exists for one run only.

    A node is real unless it shows otherwise, by signs that no server can send.
    """
    if chosen := context.node_config.get(FOLDER_KEY):
        return Path(str(chosen)).expanduser()
    is_supernode = _SUPERNODE in sys.modules or Path(sys.argv[0]).stem == "flwr-clientapp"
    if "partition-id" in context.node_config and not is_supernode:
        return None
    return platformdirs.user_state_path("fedasr") / "budgets"


def pay(privacy: LocalDp, context: Context, *, dry_run: bool = False) -> None:
    """Pays for one update, or raises. Call it before the device touches any speech."""
    guarantee, cap = privacy.guarantee, _cap(context)
    if (folder := own_folder(context)) is None:
        stored = context.state.config_records.get(_STATE, ConfigRecord()).get("json", "{}")
        paid = Ledger.model_validate_json(str(stored)).charged(guarantee, cap)
        if not dry_run:
            context.state[_STATE] = ConfigRecord({"json": paid.model_dump_json()})
        return
    try:
        # If the device made one itself, a disk that is new for each message would never run out.
        if not (folder / FILE).exists():
            raise Refusal(
                "the device has no ledger. Its owner runs `fedasr ledger FOLDER` once, and gives "
                f"the node --node-config \"{FOLDER_KEY}='FOLDER'\""
            )
        with lock_in(folder, "ledger"):
            ledger = Ledger.model_validate_json((folder / FILE).read_bytes())
            if ledger.cap is None:
                name = digest(type(privacy).__name__, privacy.model_dump())[:16]
                ledger = ledger.with_old_counts(old_counts(folder), name, guarantee)
            paid = ledger.charged(guarantee, cap)
            if not dry_run:
                paid.write(folder)
    except OSError as error:
        raise Refusal(f"the device's ledger cannot be kept: {error.strerror}") from error
    except ValidationError as error:
        raise Refusal(f"the device's {FILE} is damaged") from error


def _cap(context: Context) -> Guarantee | None:
    if CAP_KEY not in context.node_config:
        return None
    try:
        terms = {"epsilon": context.node_config[CAP_KEY], "delta": DELTA}
        return LocalDp.model_validate(terms).guarantee
    except ValidationError as error:
        raise Refusal(f"{CAP_KEY} in the node's config is no epsilon") from error


def credentials(context: Context) -> Credentials | None:
    """Returns `None` for a simulated node. The error that the server sees names no path."""
    if (folder := own_folder(context)) is None:
        return None
    try:
        return Credentials.read(folder, DEVICE)
    except InputError as error:
        raise Refusal("the device has no usable certificate. `fedasr enroll` makes one") from error


def next_turn(context: Context, turn: str | None) -> str:
    """Makes sure that the stored keys answer one message only. `None` begins a round.

    A SuperNode may handle two messages at once, each with a copy of the context. Two updates under
    the same masks would give their difference away, so the disk says which copy is the present one.
    """
    following = secrets.token_hex()
    if folder := own_folder(context):
        with lock_in(folder, "turn"):
            path = folder / "turns" / str(context.run_id)
            if turn is not None and not (path.exists() and path.read_text() == turn):
                raise Refusal("this step of the round has been answered before")
            write_private(path, following)
    return following
