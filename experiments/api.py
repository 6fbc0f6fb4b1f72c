"""Running audits from Python, through either engine."""

from collections.abc import Mapping
from typing import Any

from experiments.flower.federation import Federation
from experiments.flower.launcher import COMPONENTS, run_app
from fedasr.config import AuditConfig, ConfigError
from fedasr.errors import InputError, Problems
from fedasr.result import Result
from server.audit import run_audit
from server.jobs import Progress, silent
from server.local import LocalEngine, NotStored, StoreOnly
from server.preparation import Prepared, prepare_all


def audit(config: AuditConfig | None = None, /, **options: Any) -> Result:
    """Run an audit, write its files to `out`, and return its result.

    `options` are the fields of `AuditConfig`, and override those of `config`. Raises `InputError`
    before any training, and `AuditError` if the run reaches no result.
    """
    prepared = prepare_options((config.model_dump() if config else {}) | options)
    if len(prepared) > 1:
        raise InputError("Call audit() once for each attribute. The calls share their updates.")
    return run_prepared(prepared[0], silent)


def prepare_options(options: Mapping[str, Any]) -> list[Prepared]:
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
    return prepared


def run_prepared(prepared: Prepared, progress: Progress) -> Result:
    config = prepared.config
    if config.engine == "local":
        return run_audit(prepared, LocalEngine(config), progress)
    try:
        return run_audit(prepared, StoreOnly(config), silent)
    except NotStored:
        pass
    run_app(COMPONENTS, config.to_run_config(), Federation.for_audit(config), progress)
    return Result.load(config.out)
