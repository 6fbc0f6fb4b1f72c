"""A training, from its options to the model and the result in its output folder."""

import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from attacks.servers.catalog import choose_server
from clients.client import public_clips
from fedasr.corpora.reading import check_columns
from fedasr.defenses.deployment import ServerRule
from fedasr.defenses.grammar import parse_spec
from fedasr.defenses.guarantee import Guarantee
from fedasr.defenses.specs import Defenses, cohort_in_rounds, parse_defenses, with_sums_of
from fedasr.errors import AuditError, InputError, Problems, counted, listing
from fedasr.models.families import open_model
from fedasr.models.model import Model
from fedasr.models.provenance import TrainedOn, read_provenance, trained_speakers
from fedasr.models.saving import check_saving, digest_of_files, save_model
from fedasr.options.audit import FOR_ATTRIBUTES, FOR_SHADOWS
from fedasr.options.studies import TrainConfig
from fedasr.planning.held_out import Turns, UtilitySplit, split_speakers
from fedasr.report.output import TRAINED_ON, set_aside, write_report
from fedasr.results.kinds import Result
from fedasr.results.summaries import TrainingResult
from fedasr.storage.digests import store_key
from fedasr.storage.files import write_private
from fedasr.training.global_model import GlobalModel
from server.audit.audit import Request, prepare_request
from server.federation.loop import Checkpoint
from server.federation.runtime import Job, Runtime
from server.federation.uploads import Conditions
from server.training.curve import Curve
from server.training.federated import Dealt, Diverged, Scorer, Training, TrainingPlan, membership_in

STRATEGIES = {
    "fedavg": ServerRule(rate=1),
    "fedadam": ServerRule(rate=1e-4, optimizer="adam"),
    "fedprox": ServerRule(rate=1),
}
_AUDITED_A_CLASS = 12
_HOW_IT_RUNS = {"out", "engine", "workers", "gpu_share", "threads", "show_speech", "keep"}
_OF_THE_AUDITS = (
    *("attack", "where", "max_per_class", "max_per_speaker", "permutations", "show_speech"),
    *FOR_ATTRIBUTES,
    *FOR_SHADOWS,
)


def training_job(config: TrainConfig, runtime: Runtime) -> Job:
    problems = Problems()
    with problems.gather():
        _check_options(config)
    with problems.gather():
        check_columns(config.columns, config.corpora)
    with problems.gather():
        cohort_in_rounds(config.defense, config.per_round or sys.maxsize)
    with problems.gather():
        server = choose_server(config.server)
    with problems.gather():
        model = open_model(config.model, config.language)
        model.check()
    problems.raise_any()
    config = config.in_language(model.language)
    split = split_speakers(config.speech, model, config.test_utterances, (), config.per_round or 1)
    per_round, strategy = config.per_round or len(split.training), config.own_strategy
    cohort = cohort_in_rounds(config.defense, per_round)
    if per_round > len(split.training):
        raise InputError(
            f"--per-round can be {len(split.training)} at most: so many speakers train."
        )
    dealt = Dealt.of(split.training, config.seed)
    turns = Turns(dealt.trainable, per_round, config.utterances)
    updates: int | None = turns.most_updates(config.rounds)
    if strategy and any("updates" in step.options for step in parse_spec(config.defense).steps):
        # How often a strategy picks a device is not known, and each stops at the spec's budget.
        updates = None
    defenses = deployed = parse_defenses(
        config.defense, cohort=cohort, updates=updates, layout=model.layout
    )
    public_clips(defenses.guard)
    if defenses.cohort > per_round:
        split.warnings.append(
            f"The defense is for cohorts of {defenses.cohort:,} devices, and here {per_round} "
            "add all of that noise. The guarantee is the same, but the model is far worse than a "
            "deployment's, which `fedasr recommend` prices."
        )
        defenses = with_sums_of(defenses, per_round)
    # Fake devices leave a real one only the share of the noise that the spec gives it.
    is_alone = server.fakes_devices and not defenses.enrolled
    audited = deployed if is_alone else defenses
    guarantee = audited.proof(fakes_devices=is_alone).guarantee
    request = _audits(config, runtime, audited, 1 if is_alone else audited.cohort)
    usual = STRATEGIES["fedavg" if strategy else str(config.strategy)]
    rate, training = config.server_rate or usual.rate, config.local_training
    rule = ServerRule(rate=rate, optimizer=usual.optimizer, decays=config.server_decay)
    if config.strategy == "fedprox":
        training = replace(training, proximal=config.proximal_mu)
    plan = TrainingPlan(defenses, training, turns, config.rounds, rule, strategy=strategy)
    run = _Run(config, runtime, model, plan, guarantee, split, dealt, request)
    return Job(lambda: [run.replay() or run.train()], [config.out], lambda: not run.finished)


def _check_options(config: TrainConfig) -> None:
    unused = ["cohort", "stale_model", "shadow_corpus", "keep"]
    if config.own_strategy:
        from server.federation.grid import load_strategy

        load_strategy(config.own_strategy)
        unused += ["server_rate", "server_decay"]
    elif config.strategy not in STRATEGIES:
        raise InputError(
            f"Unknown strategy {config.strategy!r}. Choose from: {listing(STRATEGIES)}, or "
            "MODULE:NAME of a Flower strategy."
        )
    elif not config.per_round:
        raise InputError("--per-round is required.")
    if config.strategy != "fedprox":
        unused.append("proximal_mu")
    if not _is_audited(config):
        unused += _OF_THE_AUDITS
    if idle := config.changed(*dict.fromkeys(unused)):
        raise InputError(f"This training has no use for {listing(idle)}.")
    if (config.out / "model").exists() and not (config.out / TRAINED_ON).exists():
        raise InputError(f"{config.out / 'model'} is not from `fedasr train`. Give another --out.")
    if str(config.model) == str((config.out / "model").resolve()):
        raise InputError("To train that model further, give another --out.")


def _is_audited(config: TrainConfig) -> bool:
    return config.attribute.strip().lower() != "none"


def _audits(config: TrainConfig, runtime: Runtime, defenses: Defenses, summed: int) -> Request:
    """They are smaller than an audit's default, as they run several times."""
    if not _is_audited(config):
        return Request([], {})
    # Each fold needs the speakers of two sums, and there are two classes or more.
    folds = config.folds
    if config.split == "holdout":
        folds = math.ceil(1 / min(config.holdout, 1 - config.holdout))
    needed = folds * summed if summed > 1 else 0
    own = config.audit(
        max_per_class=config.max_per_class or max(_AUDITED_A_CLASS, needed),
        max_per_speaker=config.max_per_speaker or 2 * config.utterances,
    )
    try:
        return prepare_request(own, runtime.source, defenses)
    except InputError as error:
        if config.changed("attribute", "attack", "server", "where", "classes"):
            raise
        return Request([], {"the leakage": error.problems[0]})


@dataclass(frozen=True)
class _Run:
    config: TrainConfig
    runtime: Runtime
    model: Model
    plan: TrainingPlan
    guarantee: Guarantee | None
    """The one that holds against the audits' server."""
    split: UtilitySplit
    dealt: Dealt
    request: Request

    @cached_property
    def finished(self) -> TrainingResult | None:
        """The same training's result, if the folder has it and its model is whole."""
        if self.config.plugins:
            return None
        with suppress(InputError):
            earlier = Result.load(self.config.out)
            is_same = isinstance(earlier, TrainingResult) and earlier.inputs == self._inputs
            if is_same and earlier.model_digest == digest_of_files(self.config.out / "model"):
                return earlier
        return None

    def replay(self) -> TrainingResult | None:
        """Writes a finished training's pages again, as they may be lost, or its folder moved."""
        if not self.finished:
            return None
        config = self.config
        here = {"config": self.finished.config | {"out": str(config.out)}}
        result = self.finished.model_copy(update=here | {"command": config.command_line()})
        self._checkpoint.path.unlink(missing_ok=True)
        return write_report(config.out, result, extends=True)

    def train(self) -> TrainingResult:
        config, runtime, scorer = self.config, self.runtime, self._scorer
        untrained = scorer.start.sent.network(self.model, self.plan.defenses, config.seed)
        # The model, and a checkpoint with Adam's two moments beside the one that it replaces.
        check_saving(config.out / "model", self.model, untrained, copies=7)
        del untrained
        every = config.audit_every or max(math.ceil(config.rounds / 2), 1)
        due = {*range(every, config.rounds, every), config.rounds}
        trained = Training(self.plan, scorer)
        curve = Curve(due, scorer, self.split.test, self.request.audits, runtime, trained.doubts)
        # A user's code may read files or settings, so it cannot be told to be unchanged.
        checkpoint = None if config.plugins else self._checkpoint
        try:
            trained.run(runtime.engine, runtime.progress, [curve], checkpoint)
            if trained.grid:
                curve.ends(trained.plan.rounds, trained.final)
            result = self._result(trained, curve)
        except Diverged as error:
            self._checkpoint.path.unlink(missing_ok=True)
            advice = "No model was saved. Lower --lr or --server-rate."
            raise AuditError(" ".join([str(error), advice, *curve.leaks_so_far()])) from error
        self._save(trained)
        result.model_digest = digest_of_files(config.out / "model")
        result = write_report(config.out, result)
        self._checkpoint.path.unlink(missing_ok=True)
        return result

    @cached_property
    def _scorer(self) -> Scorer:
        config, plan, hardware = self.config, self.plan, self.runtime.engine.hardware()
        sent = GlobalModel.build(self.model, plan.defenses, config.seed)
        start = Conditions.of(
            config, self.model, sent, plan.local_training, plan.defenses, hardware
        )
        return Scorer(self.model, start)

    @property
    def _checkpoint(self) -> Checkpoint:
        name = f"checkpoint-{self._inputs[:8]}.safetensors"
        return Checkpoint(self.config.out / name, self._inputs)

    @cached_property
    def _inputs(self) -> str:
        options = self.config.model_dump(mode="json", exclude=_HOW_IT_RUNS)
        scored = [self.split.test, *self.dealt.held_back, *self.split.held_out]
        audited = [
            [(s.speaker, s.content, plan.label_of(i)) for i, s in enumerate(plan.samples)]
            for plan in (audit.plan for audit in self.request.audits)
        ]
        speech = [[(u.recording.digest, u.text) for u in spoken] for spoken in scored]
        training = self._scorer.start.key(self.plan.turns.identity)
        return store_key("training", training, options, speech, audited)

    def _result(self, trained: Training, curve: Curve) -> TrainingResult:
        config, guarantee, proven = self.config, self.guarantee, self.plan.defenses.guarantee
        first, last = curve.notes.first, curve.notes.last
        assert first
        assert last
        mu = proven.separation if proven else None
        strangers, progress = self.split.held_out, self.runtime.progress
        return TrainingResult(
            wer_untrained=first.rate,
            wer=last.rate,
            gain_ci95=first.interval(minus=last),
            metric=last.metric,
            test_speakers=len(set(last.speakers)),
            test_words=sum(last.words),
            rounds=curve.notes.rounds,
            membership=membership_in(trained, self.dealt, strangers, mu, progress),
            guarantee=guarantee,
            bound=guarantee.bound(0.5) if guarantee else None,
            warnings=list(self._warnings(trained)),
            synthetic=self.split.synthetic,
            **config.stamp(),
            model_hash=trained.final.hash,
            inputs=self._inputs,
        )

    def _warnings(self, trained: Training) -> Iterator[str]:
        yield from self.split.warnings
        yield from self.plan.defenses.proof().void
        if trained.grid:
            yield from trained.grid.notes()
        for reason, count in trained.notes.failures.items():
            yield f"{counted(count, 'update')} failed: {reason}."
        if dropped := trained.notes.dropped_rounds:
            cause = "too few devices replied to make up the noise"
            yield f"{counted(dropped, 'round')} left the model as it was, because {cause}."
        for name, reason in self.request.not_tested.items():
            yield f"Not tested: {name}. {reason}"

    def _save(self, trained: Training) -> None:
        """An earlier model moves to `earlier/N` with its result, and is never overwritten."""
        out, turns = self.config.out, self.plan.turns
        entered = turns.trained_on(trained.plan.rounds, trained.notes.lost)
        speakers = {turns.speakers[position][0].speaker for position in entered}
        speakers |= trained_speakers(self.model.name)
        if tuned := read_provenance(self.model.name):
            speakers.update(tuned.speakers)
        set_aside(out)
        record = TrainedOn(speakers=sorted(speakers))
        write_private(out / TRAINED_ON, record.model_dump_json(indent=2))
        network = trained.final.network(self.model, self.plan.defenses, self.config.seed)
        save_model(out / "model", self.model, network, {})
