"""Everything that is checked and decided before any training."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from attacks.catalog import Arsenal, choose_attacks
from fedasr.config import AuditConfig
from fedasr.defenses.catalog import parse_defenses
from fedasr.defenses.stack import Stack
from fedasr.errors import InputError, Problems
from fedasr.files import cache_dir, check_writable
from fedasr.models.checkpoint import Checkpoint
from fedasr.models.global_model import GlobalModel
from fedasr.planning.plan import Plan, check_split_options, make_plan, open_pools
from fedasr.planning.sources import Files, Source
from fedasr.training.hardware import detect_hardware


@dataclass(frozen=True)
class Prepared:
    config: AuditConfig
    plan: Plan
    arsenal: Arsenal
    defenses: Stack
    checkpoint: Checkpoint
    stale_checkpoint: Checkpoint | None
    """Where the attacker with old shadows trained them, without the defense."""

    @property
    def updates_a_speaker(self) -> int:
        return _most_updates(self.config, self.plan)


def prepare(config: AuditConfig, source: Source | None = None) -> Prepared:
    """For one attribute. Raises `InputError` with all the problems that can be told apart."""
    source = source or Files()
    problems = Problems()
    with problems.gather():
        check_writable(config.out, "The output folder")
    with problems.gather():
        check_writable(cache_dir(), "The store (FEDASR_CACHE)")
    with problems.gather():
        check_split_options(config)
    with problems.gather():
        if config.engine == "local":
            detect_hardware(config.precision, config.device)
    with problems.gather():
        arsenal = choose_attacks(config.attack)
    with problems.gather():
        parse_defenses(config.defense, cohort=config.cohort)
    with problems.gather():
        pools = open_pools(config, source)
    with problems.gather():
        checkpoint = Checkpoint(config.model, config.language)
        family = checkpoint.family
        stale = Checkpoint(config.stale_model, config.language) if config.stale_model else None
        if stale and stale.layout.shapes != checkpoint.layout.shapes:
            raise InputError(f"The stale model {stale.name!r} has other tensors than the model.")
    problems.raise_any()

    plan = make_plan(config, pools, family, source)
    updates = _most_updates(config, plan)
    defenses = parse_defenses(config.defense, updates=updates, cohort=config.cohort)
    stale = stale or (checkpoint if defenses.parts else None)
    return Prepared(config, plan, arsenal, defenses, checkpoint, stale)


def prepare_all(configs: Sequence[AuditConfig], source: Source | None = None) -> list[Prepared]:
    """The last of several audits is refused before the first one trains."""
    problems, prepared = Problems(), []
    for config in configs:
        with problems.gather():
            prepared.append(prepare(config, source))
    problems.raise_any()
    return prepared


def global_model(checkpoint: Checkpoint, defenses: Stack, seed: int) -> GlobalModel:
    network = checkpoint.load(seed)
    defenses.alter_model(network, seed)
    return GlobalModel.of(network, checkpoint.layout)


def _most_updates(config: AuditConfig, plan: Plan) -> int:
    return config.rounds * max(Counter(plan.design.speakers[plan.design.targets]).values())
