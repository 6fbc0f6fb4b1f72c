"""Everything that is checked and decided before any training."""

from dataclasses import dataclass

from attacks.catalog import Arsenal, choose_attacks
from fedasr.config import AuditConfig
from fedasr.errors import InputError, Problems
from fedasr.files import cache_dir, check_writable
from fedasr.models.checkpoint import Checkpoint
from fedasr.planning.plan import Plan, check_split_options, make_plan, open_pools


@dataclass(frozen=True)
class Prepared:
    config: AuditConfig
    plan: Plan
    arsenal: Arsenal
    checkpoint: Checkpoint
    stale_checkpoint: Checkpoint | None


def prepare(config: AuditConfig) -> Prepared:
    """Raises `InputError` with all the problems that can be told apart."""
    problems = Problems()
    with problems.gather():
        check_writable(config.out, "The output folder")
    with problems.gather():
        check_writable(cache_dir(), "The store (FEDASR_CACHE)")
    with problems.gather():
        check_split_options(config)
    with problems.gather():
        arsenal = choose_attacks(config.attack)
    with problems.gather():
        pools = open_pools(config)
    with problems.gather():
        checkpoint = Checkpoint(config.model, config.language)
        family = checkpoint.family
        stale = Checkpoint(config.stale_model, config.language) if config.stale_model else None
        if stale and stale.layout.shapes != checkpoint.layout.shapes:
            raise InputError(f"The stale model {stale.name!r} has other tensors than the model.")
    problems.raise_any()
    return Prepared(config, make_plan(config, pools, family), arsenal, checkpoint, stale)
