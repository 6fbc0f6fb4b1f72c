"""Everything that is checked and decided before any training."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

from attacks.attack import Attack
from attacks.catalog import SPEAKER_ATTACKS, TEXT_ATTACKS, AttackSuite, choose_attacks
from fedasr.corpora.reading import check_columns
from fedasr.defenses.channel import Channel
from fedasr.defenses.specs import parse_channel
from fedasr.errors import InputError, Problems, counted, listing
from fedasr.hardware.machine import detect_hardware
from fedasr.models.families import open_model
from fedasr.models.model import Model
from fedasr.models.provenance import read_provenance
from fedasr.models.spelling import letters_of
from fedasr.options.audit import SPEAKER, TEXT, AuditConfig
from fedasr.planning.plan import Plan, Selector
from fedasr.planning.sources import Files, Source
from fedasr.questions.attribute import AttributeQuestion
from fedasr.questions.labels import apply_filters
from fedasr.questions.speaker import SpeakerQuestion
from fedasr.questions.stratification import (
    check_cohort,
    check_split_options,
    open_corpora,
    plan_attribute,
)
from fedasr.questions.text import TextQuestion
from fedasr.questions.unlabeled import plan_speaker, plan_text
from fedasr.storage.files import cache_dir, check_writable
from fedasr.training.global_model import GlobalModel

_Question = TypeVar("_Question", AttributeQuestion, SpeakerQuestion, TextQuestion)
_DEFAULT_ATTACKS = {SPEAKER: list(SPEAKER_ATTACKS), TEXT: list(TEXT_ATTACKS)}


@dataclass(frozen=True)
class Audit(Generic[_Question]):
    """A model, a channel and a question, checked against each other."""

    config: AuditConfig
    model: Model
    channel: Channel
    question: _Question
    plan: Plan
    attacks: AttackSuite
    stale_model: Model | None
    """Where the attacker with old shadows trained them, without the defense."""
    for_later: Mapping[str, Attack] = field(default_factory=dict)
    """The featurizers of the questions that follow, so that one training serves them too."""

    @property
    def featurizers(self) -> dict[str, Attack]:
        return {**self.for_later, **self.attacks.featurizers}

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


def prepare_attribute(config: AuditConfig, model: Model | None = None) -> Audit[AttributeQuestion]:
    if config.attribute in ("", SPEAKER, TEXT):
        raise InputError("Give --attribute, and one that has classes, such as gender.")
    return prepare(config, model=model)


def check_attacks(attribute: str, names: Iterable[str]) -> None:
    """The text has attacks of its own, and they serve no other question."""
    if odd := [name for name in names if (name in TEXT_ATTACKS) != (attribute == TEXT)]:
        raise InputError(f"The {attribute} cannot be attacked by {listing(odd)}.")


def prepare(
    config: AuditConfig, source: Source | None = None, model: Model | None = None
) -> Audit[Any]:
    """For one question. Raises `InputError` with all the problems that can be told apart.

    A `model` takes the place of the one that the config names.
    """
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
        attacks = choose_attacks(config.attack or _DEFAULT_ATTACKS.get(config.attribute, ()))
        check_attacks(config.attribute, attacks.members)
    with problems.gather():
        if config.attribute in (SPEAKER, TEXT):
            corpus = source.corpus(config.corpus, config.columns)
            corpus = replace(corpus, utterances=apply_filters(corpus.utterances, config.where))
        else:
            corpora = open_corpora(config, source)
    with problems.gather():
        model = model or open_model(config.model, config.language)
        model.check()
        stale = open_model(config.stale_model, config.language) if config.stale_model else None
        if stale and stale.layout.shapes != model.layout.shapes:
            raise InputError(f"The stale model {stale.name!r} has other tensors than the model.")
    problems.raise_any()
    assert model

    selector = Selector(model, config.seed, source)
    if provenance := read_provenance(config.model):
        selector.bar(provenance)
    question: Any
    if config.attribute == SPEAKER:
        plan, question = plan_speaker(config, corpus, selector)
    elif config.attribute == TEXT:
        plan, question = plan_text(config, corpus, selector)
    else:
        plan, question = plan_attribute(config, corpora, selector)
    check_cohort(plan.split, cohort)
    plan = replace(plan, notes=[*plan.notes, *_notes(model, plan)])
    updates = _most_updates(config, plan)
    channel = parse_channel(config.defense, cohort=cohort, updates=updates, layout=model.layout)
    stale = stale or (model if channel.stages and config.attribute != TEXT else None)
    return Audit(config, model, channel, question, plan, attacks, stale)


def _notes(model: Model, plan: Plan) -> Iterator[str]:
    """Where the simulated training departs from what its user might assume."""
    if any(map(model.layout.is_statistic, model.layout.state_shapes)):
        yield (
            "The clients kept their BatchNorm statistics to themselves. One that sends its whole "
            "state_dict() also sends these averages of its speech, and may leak more."
        )
    texts = [u.text for sample in plan.samples for u in sample.utterances if not u.text.isascii()]
    lost = [
        {c for c in letters_of(text) if not c.isascii()} - set(letters_of(model.normalize(text)))
        for text in texts
    ]
    if respelled := sum(map(bool, lost)):
        yield (
            f"The model has no {listing(sorted(set().union(*lost)))}, so it trained on the nearest "
            f"spelling of {counted(respelled, 'transcript')}."
        )


def _most_updates(config: AuditConfig, plan: Plan) -> int:
    return config.rounds * max(Counter(plan.split.speakers[plan.split.targets]).values())
