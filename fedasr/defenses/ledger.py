"""A device's privacy ledger: one file for all specs, runs and servers."""

import math
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel

from fedasr.defenses.guarantee import Guarantee, epsilon_at
from fedasr.errors import BudgetSpent, counted
from fedasr.storage.files import check_writable, lock_in, read_record, write_private

FILE = "ledger.json"
DELTA = 1e-5
"""A cap, and what has been spent of it, are stated as an epsilon at this delta."""
_SPEC_FOLDER = "[0-9a-f]" * 16


class Ledger(BaseModel):
    """A ledger holds a device's budget, in squares of Gaussian DP's mu: those add up over specs."""

    cap: float | None = None
    """The whole guarantee of the first spec under which the device sent an update."""
    spent: list[float] = []

    def charged(self, guarantee: Guarantee, cap: Guarantee | None) -> "Ledger":
        """Returns it with one more update, or raises. The owner's `cap` overrides its own."""
        whole = guarantee.separation**2
        price, own_cap = whole / guarantee.updates, whole if self.cap is None else self.cap
        # Specs with the same price count together, so another clipping norm renews nothing.
        if sum(math.isclose(paid, price) for paid in self.spent) >= guarantee.updates:
            raise BudgetSpent(
                f"epsilon was spent on {counted(guarantee.updates, 'update')}, as its spec says"
            )
        if not sum(self.spent) + price <= (cap.separation**2 if cap else own_cap) * (1 + 1e-9):
            raise BudgetSpent(
                f"epsilon was spent on {counted(len(self.spent), 'update')}, and the rest does not "
                "pay for this one. Only fedasr-epsilon in the node's config raises the cap"
            )
        return Ledger(cap=own_cap, spent=[*self.spent, price])

    def with_old_counts(self, counts: Mapping[Path, int], name: str, own: Guarantee) -> "Ledger":
        """`name` is that of the folder of this spec. Any other counts as one whole guarantee."""
        whole, spent = own.separation**2, list(self.spent)
        for folder, count in counts.items():
            spent += [whole / own.updates] * count if folder.name == name else [whole]
        return Ledger(cap=self.cap, spent=spent)

    def write(self, folder: Path) -> None:
        write_private(folder / FILE, self.model_dump_json(), durable=True)


def old_counts(folder: Path) -> dict[Path, int]:
    """Release 0.2.0 kept an empty file for each update, in a folder named by the spec's digest."""
    firsts = folder.glob(f"**/{_SPEC_FOLDER}/1")
    return {first.parent: len(list(first.parent.iterdir())) for first in firsts}


def create_or_describe(folder: Path) -> str:
    """Creates a ledger where there is none. One that exists is never changed."""
    check_writable(folder, "The ledger")
    with lock_in(folder, "ledger"):
        if is_new := not (folder / FILE).exists():
            Ledger().write(folder)
        ledger = read_record(folder / FILE, Ledger)
    lines = [f"{'Created a ledger in' if is_new else 'The ledger is in'} {folder}."]
    if ledger.cap is not None:
        spent, cap = (epsilon_at(math.sqrt(x), DELTA) for x in (sum(ledger.spent), ledger.cap))
        lines.append(
            f"Spent: epsilon {spent:.3g} at delta {DELTA:g}, on "
            f"{counted(len(ledger.spent), 'update')}. The cap is epsilon {cap:.3g}, unless the "
            "node's config has fedasr-epsilon."
        )
    elif old := sum(old_counts(folder).values()):
        lines.append(f"Spent: {counted(old, 'update')} under fedasr 0.2.0.")
    else:
        lines.append("Nothing is spent. The guarantee of its first spec will be its cap.")
    return "\n".join([*lines, f"Give the node: --node-config \"fedasr-budget='{folder}'\""])
