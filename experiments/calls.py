"""What the Python functions share: objects among their options, seeds, and progress."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

from attacks.attack import Attack
from experiments.cli.display import ProgressBar
from fedasr.defenses.defense import Defense
from fedasr.errors import InputError
from fedasr.models.model import Model
from fedasr.options.audit import AuditConfig, Folder, Seed, Validated
from fedasr.plugins.objects import NOTE, Objects
from fedasr.progress import Progress, silent, staged
from fedasr.report.output import write_report
from fedasr.results.findings import Report
from fedasr.results.repeats import Repeats
from fedasr.storage.files import Say, occupied, quiet, scratch_store

UNSET: Any = ...
Names = str | Sequence[str]
AnyModel = str | os.PathLike[str] | Model | type[Model]
_OneAttack = str | Attack | type[Attack]
Attacks = _OneAttack | Sequence[_OneAttack]
_OneDefense = str | Defense | type[Defense] | None
Defenses = _OneDefense | Sequence[_OneDefense]

_Report = TypeVar("_Report", bound=Report)
_Work = Callable[[dict[str, Any], Progress, Say], _Report]


class _Seeds(Validated):
    seeds: list[Seed]
    out: Folder


class Call:
    """The options of one call, as text. Objects among them are named by references."""

    def __init__(self, arguments: Mapping[str, Any], config: AuditConfig | None = None) -> None:
        """`arguments` are the function's `locals()`."""
        given = {k: v for k, v in arguments.items() if v is not UNSET and k != "config"}
        given |= given.pop("options")
        self._seeds, self._is_shown = given.pop("seeds"), given.pop("progress")
        if self._seeds is not None and "seed" in given:
            raise InputError("Give seed or seeds, and not both.")
        if not isinstance(self._is_shown, bool):
            raise InputError(f"progress is {self._is_shown!r}. It should be True or False.")
        self._engine = str(given.get("engine", "")).strip().lower()
        self._objects = Objects()
        for key in {"model", "stale_model", "trainer"} & set(given):
            if not isinstance(given[key], str | os.PathLike | None):
                given[key] = self._objects.reference(given[key], with_settings=False)
        if not isinstance(given.get("attack", ""), str):
            given["attack"] = self._objects.names(given["attack"])
        self.options: dict[str, Any] = (config.model_dump() if config else {}) | given

    def spec(self, defenses: Defenses) -> str:
        """Of these defenses, applied one after another."""
        return "+".join(self._objects.names(defenses))

    def run(self, work: _Work[_Report], has_engine: bool = True) -> _Report | Repeats[_Report]:
        options = dict(self.options)
        if self._objects and self._engine == "flower":
            raise InputError(
                "Flower's processes cannot run an object of this one. Leave engine out, or put the "
                "code in a module and name it as MODULE:NAME."
            )
        if self._objects and has_engine:
            options["engine"] = self._engine or "local"
        store = scratch_store() if self._objects else nullcontext()
        with self._objects.lent(), store, self._display() as (progress, say):
            if self._objects:
                say(NOTE)
            if self._seeds is None:
                return work(options, progress, say)
            return _repeat(work, options, self._seeds, progress, say)

    @contextmanager
    def _display(self) -> Iterator[tuple[Progress, Say]]:
        if self._is_shown:
            with ProgressBar() as bar:
                yield bar, bar.say
        else:
            yield silent, quiet


def _repeat(
    work: _Work[_Report],
    options: Mapping[str, Any],
    seeds: Iterable[int],
    progress: Progress,
    say: Say,
) -> Repeats[_Report]:
    asked = _Seeds(seeds=seeds, **{key: options[key] for key in {"out"} & set(options)})
    if len(set(asked.seeds)) < max(len(asked.seeds), 1):
        raise InputError(f"seeds is {asked.seeds}. Give one or more, and each of them once.")
    runs = {}
    with occupied(asked.out, say):
        for seed in asked.seeds:
            own = {**options, "seed": seed, "out": asked.out / f"seed-{seed}"}
            runs[seed] = work(own, staged(progress, f"seed {seed}"), say)
        repeats: Repeats[_Report] = Repeats(runs=runs)
        write_report(asked.out, repeats)
    return repeats
