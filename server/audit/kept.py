"""The folder that `audit --keep` writes. It needs neither the store, the corpus nor the model.

capture.json               each question's entries, with the truth about their senders
updates/KEY/               the attacks' features, filed as in the store
weights/KEY.safetensors    with `--keep updates`
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain, count
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pydantic_core
from pydantic import BaseModel, model_validator

from attacks.catalog import AttackSuite, choose_attacks, stored_attacks
from fedasr.capture import Capture, Entry, Loader
from fedasr.errors import InputError
from fedasr.models.layout import Layout
from fedasr.options.audit import AuditConfig
from fedasr.planning.plan import Plan
from fedasr.plugins import Choice
from fedasr.progress import Progress, silent
from fedasr.results.findings import Circumstances
from fedasr.storage.files import make_private_folder, read_record, write_private
from fedasr.storage.store import Store, is_intact
from server.federation.kept import KeptUpdates
from server.federation.uploads import features_of

FOLDER, INDEX = "capture", "capture.json"
_ARRAY = "numpy.ndarray"


class Part(BaseModel, arbitrary_types_allowed=True):
    """A part is the capture of one question, and its truth."""

    entries: list[Entry]
    shadows: dict[str, list[list[Entry]]]
    layout: Layout
    circumstances: Circumstances
    plan: Plan

    @model_validator(mode="before")
    @classmethod
    def _with_arrays(cls, stored: Any) -> Any:
        if isinstance(stored, list):
            return list(map(cls._with_arrays, stored))
        if not isinstance(stored, dict):
            return stored
        if _ARRAY in stored:
            return np.array(stored[_ARRAY], stored["dtype"])
        return {key: cls._with_arrays(value) for key, value in stored.items()}

    @property
    def keys(self) -> list[str]:
        entries = chain(self.entries, *chain(*self.shadows.values()))
        return list(dict.fromkeys(entry.key for entry in entries if not entry.failure))

    def capture(self, load: Loader) -> Capture:
        return Capture(self.entries, load, self.layout, self.circumstances, shadows=self.shadows)


class Index(BaseModel):
    schema_version: Literal[1] = 1
    config: dict[str, Any]
    given: list[str]
    attacks: dict[str, tuple[str, ...]] = {}
    parts: dict[str, Part] = {}


class KeptCapture:
    def __init__(self, path: Path) -> None:
        self.path, self.store, self.updates = path, Store(path), KeptUpdates(path)

    @cached_property
    def index(self) -> Index:
        return read_record(self.path / INDEX, Index)

    @property
    def has_updates(self) -> bool:
        return self.index.config["keep"] == "updates"

    def check_place(self) -> None:
        if self.path.exists() and not (self.path / INDEX).is_file():
            raise InputError(f"{self.path} is not from --keep, and would be in its way.")

    def resumes(self, config: AuditConfig) -> bool:
        return self.path.exists() and not config.plugins and self.index.config == config.record()

    def begin(self, config: AuditConfig) -> None:
        """The same audit goes on where it stopped. Another's capture moves to `earlier`."""
        if self.path.exists() and not self.resumes(config):
            make_private_folder(earlier := self.path.with_name("earlier"))
            names = (earlier / f"{FOLDER}-{number}" for number in count(1))
            self.path.rename(next(name for name in names if not name.exists()))
        if not self.path.exists():
            self._write(Index(config=config.record(), given=list(config.given)))

    def add(
        self, question: str, capture: Capture, plan: Plan, members: Mapping[str, tuple[str, ...]]
    ) -> None:
        """`members` are the attacks whose features the capture's store has."""
        assert capture.store
        own = {name: getattr(capture, name) for name in Part.model_fields if name != "plan"}
        part = Part.model_construct(**own, plan=plan)
        for key in part.keys:
            for id_ in set(chain(*members.values())):
                features = capture.store.features_path(key, id_).read_bytes()
                write_private(self.store.features_path(key, id_), features)
        parts = self.index.parts | {question: part}
        self._write(self.index.model_copy(update={"attacks": members, "parts": parts}))

    def attacks(self, wanted: Sequence[Choice], family: str = "attribute") -> AttackSuite:
        if wanted and self.has_updates:
            return choose_attacks(wanted, family)
        return stored_attacks(self.index.attacks, wanted, family)

    @contextmanager
    def loader(
        self, attacks: AttackSuite, keys: Sequence[str], progress: Progress = silent
    ) -> Iterator[Loader]:
        """A user's attack reads the kept updates anew each time, as it may have been edited."""
        due = {}
        for id_, featurizer in attacks.featurizers.items():
            is_whole = all(is_intact(self.store.features_path(key, id_)) for key in keys)
            if self.has_updates and not (is_whole and featurizer.is_built_in):
                due[id_] = featurizer
            elif not is_whole:
                raise InputError(f"Some features of {id_} in {self.path} are missing or damaged.")
        with Store().scratch() as scratch:
            for done, key in enumerate(keys if due else (), start=1):
                after, sent, common = self.updates.open(key)
                scratch.put(key, features_of(due, sent.weights, after, sent, common), None)
                progress(done, len(keys), "reading updates")
            yield attacks.loader(
                lambda key, id_: (scratch if id_ in due else self.store).features_path(key, id_)
            )

    def _write(self, index: Index) -> None:
        def plain(array: np.ndarray) -> dict[str, Any]:
            return {_ARRAY: array.tolist(), "dtype": array.dtype.str}

        self.index = index
        write_private(self.path / INDEX, pydantic_core.to_json(index, fallback=plain))
