"""Running audits from Python, through either engine."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from experiments.flower.federation import federation_for
from experiments.flower.launcher import run_audits
from fedasr.config import AuditConfig, ConfigError
from fedasr.errors import InputError, Problems
from fedasr.result import Result
from server.audit import run_audit
from server.local import LocalEngine, NotStored, StoreOnly
from server.preparation import Prepared, prepare_all
from server.status import Progress, silent


def audit(config: AuditConfig | None = None, /, **options: Any) -> Result:
    """Run an audit, write its files to `out`, and return its result.

    `options` are the fields of `AuditConfig`, and override those of `config`. Raises `InputError`
    before any training, and `AuditError` if the run reaches no result.
    """
    prepared = prepare_options((config.model_dump() if config else {}) | options)[1]
    if len(prepared) > 1:
        raise InputError("Call audit() once for each attribute. The calls share their updates.")
    return run_prepared(prepared[0], silent)


def prepare_options(options: Mapping[str, Any]) -> tuple[AuditConfig, list[Prepared]]:
    """An audit for each attribute. Faults in the options and in what they name come together."""
    problems = Problems()
    with problems.gather():
        try:
            config = AuditConfig(**options)
        except ConfigError as error:
            for problem in error.problems:
                problems.add(problem)
            if error.keys & {"corpus", "attribute", "out"}:
                raise
            config = AuditConfig(**{k: v for k, v in options.items() if k not in error.keys})
        prepared = prepare_all(config.by_attribute())
    problems.raise_any()
    return config, prepared


def run_prepared(prepared: Prepared, progress: Progress) -> Result:
    config = prepared.config
    if config.engine == "local":
        return run_audit(prepared, LocalEngine(config), progress)
    if result := from_store(prepared):
        return result
    return run_audits(config, federation_for(config), progress)[0]


def from_store(prepared: Prepared) -> Result | None:
    """The result, if it needs no training and so no federation."""
    with suppress(NotStored):
        return run_audit(prepared, StoreOnly(prepared.config), silent)
    return None
