"""Everything that is checked and decided before any training."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from attacks.catalog import AttackSuite, check_attacks, choose_attacks
from attacks.featurizer import Featurizer
from attacks.servers.catalog import HONEST, NamedServer, choose_server
from clients.client import public_clips
from fedasr.corpora.reading import NODES, check_columns
from fedasr.defenses.specs import Defenses, parse_defenses
from fedasr.errors import InputError, Problems, counted, listing
from fedasr.hardware.machine import Hardware, detect_hardware
from fedasr.models.families import open_model
from fedasr.models.model import Model
from fedasr.models.spelling import letters_of
from fedasr.options.audit import FEWEST_PERMUTATIONS, AuditConfig
from fedasr.planning.attribute import check_cohort
from fedasr.planning.plan import Plan, Selector
from fedasr.planning.sources import Source
from fedasr.reasons import Reason
from fedasr.storage.files import cache_dir, check_writable
from fedasr.training.global_model import GlobalModel
from server.audit.kept import KeptCapture
from server.evaluation import QUESTIONS, question_named
from server.federation.uploads import Conditions
from server.questions.question import Question


@dataclass(frozen=True)
class Audit:
    config: AuditConfig
    server: NamedServer
    model: Model
    defenses: Defenses
    question: Question
    plan: Plan
    stale_model: Model | None
    """Where the attacker with old shadows trained them, without the defense."""
    for_others: Sequence[AttackSuite] = ()
    """The attacks of other questions, so that one training serves them too."""
    start: GlobalModel | None = None
    """The W_g of a training under way, in place of the model's own."""
    doubts: Sequence[Reason] = ()
    kept: KeptCapture | None = None

    @property
    def attacks(self) -> AttackSuite:
        return self.question.attacks

    @property
    def featurizers(self) -> dict[str, Featurizer]:
        suites = (*self.for_others, self.attacks)
        return {id_: each for suite in suites for id_, each in suite.featurizers.items()}

    @property
    def updates_a_speaker(self) -> int:
        return _most_updates(self.config, self.plan)

    @property
    def updates_allowed(self) -> int:
        """The noise may be set for more updates than a speaker sends in this audit."""
        privacy = self.defenses.privacy
        return max(self.updates_a_speaker, privacy.guarantee.updates if privacy else 0)

    @property
    def seen(self) -> Defenses:
        """The defenses as this server sees them. One that opens the sums sees single updates."""
        return replace(self.defenses, cohort=1) if self.server.opens_sums else self.defenses

    @cached_property
    def noise_free(self) -> Defenses:
        """The attacker makes its own shadows, and need not put noise on them or average them."""
        return self.defenses.without_noise(self.model.layout)

    @property
    def is_obscured(self) -> bool:
        return self.noise_free != self.seen

    def global_model(self) -> GlobalModel:
        return self.start or GlobalModel.build(self.model, self.defenses, self.config.seed)

    def conditions(self, sent: GlobalModel, hardware: Hardware) -> Conditions:
        config = self.config
        return Conditions.of(config, self.model, sent, config.local_training, self.seen, hardware)


def prepare_attribute(config: AuditConfig, model: Model | None = None) -> Audit:
    if not config.attribute or config.attribute in QUESTIONS:
        raise InputError("Give --attribute, and one that has classes, such as gender.")
    return prepare(config, model=model)


def prepare(
    config: AuditConfig,
    source: Source | None = None,
    model: Model | None = None,
    defenses: Defenses | None = None,
    rivals: Sequence[str] = (),
) -> Audit:
    """For one question. Raises `InputError` with all the problems that can be told apart.

    A `model` or `defenses` take the place of those that the config names. Speakers who
    fine-tuned the model stay out, and so do those of the `rivals` that it is compared with.
    """
    source, problems, cohort = source or Source(), Problems(), config.cohort
    kind = question_named(config.attribute)
    with problems.gather():
        check_writable(cache_dir(), "The store (FEDASR_CACHE)")
    with problems.gather():
        given = defenses or parse_defenses(config.defense, cohort=cohort)
        cohort = given.cohort
        public_clips(given.guard)
    with problems.gather():
        server = choose_server(config.server or kind.usual_server)
    with problems.gather():
        _check_strategy(config)
    with problems.gather():
        _check_split_options(config, cohort)
    with problems.gather():
        check_columns(config.columns, config.corpora)
    with problems.gather():
        if config.engine == "local":
            detect_hardware(config.precision, config.device)
    with problems.gather():
        attacks = choose_attacks(config.attack, kind.family)
        check_attacks(config.attack, kind.family, config.attribute)
    with problems.gather():
        planner = kind.planner(config.speech, source)
    with problems.gather():
        model = model or open_model(config.model, config.language)
        model.check()
        stale = open_model(config.stale_model, config.language) if config.stale_model else None
        if stale and stale.layout.shapes != model.layout.shapes:
            raise InputError(f"The stale model {stale.name!r} has other tensors than the model.")
    problems.raise_any()
    assert model
    selector = Selector(model, config.seed, source)
    selector.bar_tuners_of([str(config.model), *rivals])
    plan, server = planner(selector), replace(server, meets_enrolled=given.enrolled)
    if not server.opens_sums:
        check_cohort(plan.split, cohort)
    elif server.isolates and cohort > (speakers := len(set(plan.split.speakers))):
        raise InputError(f"A cohort of {cohort} needs as many speakers. There are {speakers}.")
    plan = replace(plan, notes=[*plan.notes, *_notes(model, plan)])
    updates = _most_updates(config, plan)
    defenses = defenses or parse_defenses(
        config.defense, cohort=cohort, updates=updates, layout=model.layout
    )
    if defenses.stages and kind.learns_from_shadows and server.name == HONEST:
        stale = stale or model
    attacks = attacks.of_server(server.server)
    config = with_permutations(config.in_language(model.language), attacks, kind)
    question = kind(attacks, config.permutations, config.seed, model=model)
    return Audit(config, server, model, defenses, question, plan, stale)


def with_permutations(
    config: AuditConfig, attacks: AttackSuite, kind: type[Question]
) -> AuditConfig:
    """All attacks share the permutations, as each p-value is against the best of them."""
    if kind.family == "attribute" and attacks.refitted and "permutations" not in config.given:
        return config.but(permutations=FEWEST_PERMUTATIONS)
    return config


def _check_strategy(config: AuditConfig) -> None:
    if config.own_strategy:
        from server.federation.grid import load_strategy

        load_strategy(config.own_strategy)
        if choose_server(config.server or HONEST).name != HONEST:
            raise InputError("A strategy decides what the devices are sent, so leave out --server.")
    elif config.strategy != "fedavg":
        raise InputError(
            f"An audit's strategy is fedavg or MODULE:NAME, and not {config.strategy!r}. Flower's "
            "own are named as in flwr.serverapp.strategy:FedAdam."
        )


def _check_split_options(config: AuditConfig, cohort: int) -> None:
    problems = Problems()
    if (config.shadows_per_class or config.shadow_only) and config.split != "holdout":
        problems.add("shadows-per-class and shadow-only need split=holdout.")
    if config.changed("folds") and (config.split != "kfold" or config.shadow_corpus):
        problems.add("folds needs split=kfold, and no shadow corpus. Leave it out.")
    if config.changed("holdout") and (config.split != "holdout" or config.shadows_per_class):
        problems.add("holdout needs split=holdout, and no shadows-per-class. Leave it out.")
    if config.shadow_corpus and config.split != "kfold":
        problems.add("With a shadow corpus there is nothing to split: leave split out.")
    if cohort > 1 and config.split == "loso":
        problems.add("A cohort needs several target speakers, so it cannot go with split=loso.")
    if config.corpus == NODES and (cohort > 1 or config.shadow_corpus):
        problems.add(f"The corpus {NODES} goes with neither a cohort nor a shadow corpus.")
    problems.raise_any()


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
