"""Everything that is checked and decided before any training."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from attacks.catalog import AttackSuite, choose_attacks
from fedasr.channel import Channel
from fedasr.config import AuditConfig
from fedasr.corpora.reading import check_columns
from fedasr.defenses.specs import parse_channel
from fedasr.errors import InputError, Problems
from fedasr.files import cache_dir, check_writable
from fedasr.models.families import open_model
from fedasr.models.global_model import GlobalModel
from fedasr.models.huggingface import HuggingFaceModel
from fedasr.models.model import Model
from fedasr.models.provenance import read_provenance
from fedasr.planning.plan import Plan, Selector
from fedasr.planning.sources import Files, Source
from fedasr.questions.attribute import AttributeQuestion
from fedasr.questions.stratification import check_split_options, open_corpora, plan_attribute
from fedasr.training.hardware import detect_hardware


@dataclass(frozen=True)
class Audit:
    """A model, a channel and a question, checked against each other."""

    config: AuditConfig
    model: HuggingFaceModel
    channel: Channel
    question: AttributeQuestion
    plan: Plan
    attacks: AttackSuite
    stale_model: Model | None
    """Where the attacker with old shadows trained them, without the defense."""

    @property
    def updates_a_speaker(self) -> int:
        return _most_updates(self.config, self.plan)

    @cached_property
    def noise_free(self) -> Channel:
        """The attacker makes its own shadows, and need not put noise on them or average them."""
        return self.channel.without_noise(self.model.layout)

    @property
    def is_obscured(self) -> bool:
        """By noise, or by averaging."""
        return self.noise_free != self.channel

    def global_model(self) -> GlobalModel:
        return GlobalModel.build(self.model, self.channel, self.config.seed)


def prepare(config: AuditConfig, source: Source | None = None) -> Audit:
    """For one attribute. Raises `InputError` with all the problems that can be told apart."""
    source, problems, cohort = source or Files(), Problems(), config.cohort
    with problems.gather():
        check_writable(config.out, "The output folder")
    with problems.gather():
        check_writable(cache_dir(), "The store (FEDASR_CACHE)")
    with problems.gather():
        cohort = parse_channel(config.defense, cohort=cohort).cohort
    with problems.gather():
        check_split_options(config, cohort)
    with problems.gather():
        check_columns(config.columns, config.corpora)
    with problems.gather():
        if config.engine == "local":
            detect_hardware(config.precision, config.device)
    with problems.gather():
        attacks = choose_attacks(config.attack)
    with problems.gather():
        corpora = open_corpora(config, source)
    with problems.gather():
        model = open_model(config.model, config.language)
        model.check_processor()
        stale = open_model(config.stale_model, config.language) if config.stale_model else None
        if stale and stale.layout.shapes != model.layout.shapes:
            raise InputError(f"The stale model {stale.name!r} has other tensors than the model.")
    problems.raise_any()

    selector = Selector(model, config.seed, source)
    if provenance := read_provenance(config.model):
        selector.bar(provenance)
    plan, question = plan_attribute(config, corpora, selector, cohort)
    updates = _most_updates(config, plan)
    channel = parse_channel(config.defense, cohort=cohort, updates=updates, layout=model.layout)
    stale = stale or (model if channel.stages else None)
    return Audit(config, model, channel, question, plan, attacks, stale)


def prepare_all(configs: Sequence[AuditConfig], source: Source | None = None) -> list[Audit]:
    """The last of several audits is refused before the first one trains."""
    problems, audits = Problems(), []
    for config in configs:
        with problems.gather():
            audits.append(prepare(config, source))
    problems.raise_any()
    return audits


def _most_updates(config: AuditConfig, plan: Plan) -> int:
    return config.rounds * max(Counter(plan.split.speakers[plan.split.targets]).values())
