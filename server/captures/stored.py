"""`fedasr.Capture`: a capture on disk, as rows and arrays for a notebook."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from attacks.catalog import stored_attacks
from attacks.live.folder import CaptureFolder
from fedasr.capture import Entry
from fedasr.errors import InputError
from fedasr.planning.plan import Plan
from fedasr.plugins import choices
from fedasr.storage.store import is_intact
from server.audit.kept import FOLDER, INDEX, KeptCapture
from server.questions.groups import columns_of


def open_capture(path: Path) -> KeptCapture | CaptureFolder:
    for folder in (path, path / FOLDER):
        if (folder / INDEX).is_file():
            if not (kept := KeptCapture(folder)).index.parts:
                raise InputError(f"The audit that began {folder} has not finished. Run it again.")
            return kept
    return CaptureFolder.latest(path)


class StoredCapture:
    """A capture holds the updates that a server received, from `--keep` or a `PassiveAdversary`.

        capture = fedasr.Capture.load("results/a/capture")
        frame, features = pandas.DataFrame(capture.rows()), capture.features("centroid")

    `rows`, `features` and `updates` have one order. Replies that failed are in none of them.
    """

    def __init__(self, source: KeptCapture | CaptureFolder) -> None:
        self._source, self._rows = source, dict[str, dict[str, Any]]()
        found: list[tuple[Entry, Plan | None]]
        if isinstance(source, KeptCapture):
            found = [(e, part.plan) for part in source.index.parts.values() for e in part.entries]
        else:
            found = [(entry, None) for entry in source.entries()]
        for entry, plan in sorted(found, key=lambda each: each[0].round):
            if not entry.failure:
                self._rows.setdefault(entry.key, {}).update(_row(entry, plan))

    @classmethod
    def load(cls, folder: str | Path) -> "StoredCapture":
        """Opens an audit's `OUT/capture`, or the latest run in an adversary's `out`."""
        return cls(open_capture(Path(folder).expanduser().absolute()))

    def __fspath__(self) -> str:
        return str(self._source.path)

    def rows(self) -> list[dict[str, Any]]:
        """Returns each update's `speaker`, `round` and known labels.

        A cohort's mean has its speakers joined by "+", and the labels that all of them share.
        """
        return [dict(row) for row in self._rows.values()]

    def features(self, attack: Any) -> np.ndarray:
        """Returns a row for each update. The attack is a name, or on kept updates also your own.

        The rows of `linear` are short: they keep only the inner products of whole updates.
        """
        source, keys = self._source, list(self._rows)
        if isinstance(source, KeptCapture):
            attacks = source.attacks(choices(attack))
            with source.loader(attacks, keys) as load:
                return np.hstack([load(keys, id_).values for id_ in attacks.featurizers])
        attacks = stored_attacks(source.record.attacks, choices(attack))
        for path in (source.features_path(k, id_) for k in keys for id_ in attacks.featurizers):
            if not is_intact(path):
                raise InputError(f"{path} is missing or damaged.")
        load = attacks.loader(source.features_path, fill=True)
        return np.hstack([load(keys, id_).values for id_ in attacks.featurizers])

    def updates(self) -> Iterator[dict[str, torch.Tensor]]:
        """Yields each W_s - W_g as its trained tensors by name, and holds one at a time."""
        source = self._source
        if not (isinstance(source, KeptCapture) and source.has_updates):
            raise InputError("This capture holds only features. `audit --keep updates` keeps more.")
        for layout, before, after in map(source.update, self._rows):
            yield {name: after[name] - before[name] for name in layout.shapes if name in after}


def _row(entry: Entry, plan: Plan | None) -> dict[str, Any]:
    if plan is None:
        return {"speaker": "+".join(entry.senders), "round": entry.round}
    own = {"speaker": "+".join(plan.speakers[id_] for id_ in entry.senders), "round": entry.round}
    first, *others = (columns_of(plan, id_).items() for id_ in entry.senders)
    shared = dict(pair for pair in first if all(pair in other for other in others))
    return own | {name: value for name, value in shared.items() if name not in own}
