"""A training, from its options to the model and the result in its output folder."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from attacks.servers.catalog import fakes_devices
from clients.guarding import public_clips
from fedasr.corpora.reading import check_columns
from fedasr.defenses.channel import Channel
from fedasr.defenses.deployment import ServerRule
from fedasr.defenses.grammar import parse_options, split_spec, stage_name
from fedasr.defenses.guarantee import Guarantee
from fedasr.defenses.specs import parse_channel, with_sums_of
from fedasr.errors import InputError, Problems, counted, listing
from fedasr.models.export import check_disk_for, save_model
from fedasr.models.families import open_model
from fedasr.models.model import Model
from fedasr.models.provenance import TrainedOn, read_provenance, trained_speakers
from fedasr.options.studies import TrainConfig
from fedasr.planning.held_out import Turns, UtilitySplit, split_for_utility
from fedasr.planning.plan import CheckedUtterance
from fedasr.report.output import TRAINED_ON, set_aside, write_report
from fedasr.results.training import Training
from fedasr.statistics.wer import WordErrors, word_errors
from fedasr.storage.digests import digest
from fedasr.storage.files import check_output, write_private
from fedasr.training.global_model import GlobalModel
from server.audit.request import Request, prepare_request
from server.federation.checkpoint import Checkpoint
from server.federation.loop import Federation, taking_turns
from server.federation.runtime import Job, Runtime
from server.federation.uploads import Conditions
from server.strategies.catalog import STRATEGIES
from server.strategies.fedavg import FedProx
from server.strategies.strategy import Strategy
from server.training.curve import Curve, Measured
from server.training.membership import Dealt, find_members, losses_of

_AUDITED_A_CLASS = 12
_HOW_IT_RUNS = {"out", "engine", "workers", "gpu_share", "threads", "show_speech"}


def training_job(config: TrainConfig, runtime: Runtime) -> Job:
    problems = Problems()
    with problems.gather():
        _check_options(config)
    with problems.gather():
        check_columns(config.columns, config.corpora)
    with problems.gather():
        _cohort(config)
    with problems.gather():
        (model := open_model(config.model, config.language)).check()
    problems.raise_any()
    split = split_for_utility(config, config.test_utterances)
    if config.per_round > len(split.training):
        raise InputError(
            f"--per-round can be {len(split.training)} at most: so many speakers train."
        )
    dealt = Dealt.of(split.training, config.seed)
    turns = Turns(dealt.trainable, config.per_round, config.utterances)
    updates = turns.most_updates(config.rounds)
    channel = parse_channel(
        config.defense, cohort=_cohort(config), updates=updates, layout=model.layout
    )
    public_clips(channel.guard)
    is_alone, deployed = fakes_devices(config.server), channel
    if channel.cohort > config.per_round:
        split.warnings.append(
            f"The defense is for sums of {channel.cohort:,} devices, and here {config.per_round} "
            "add all of that noise. The guarantee is the same, but the model is far worse than a "
            "deployment's, which `fedasr recommend` prices."
        )
        channel = with_sums_of(channel, config.per_round)
    # Fake devices leave a real one only the share of the noise that the spec gives it.
    audited = deployed if is_alone else channel
    guarantee = audited.guarantee_alone if is_alone else audited.guarantee
    request = _audits(config, runtime, audited, 1 if is_alone else audited.cohort)
    run = _Run(config, runtime, model, channel, guarantee, split, dealt, turns, request)
    return Job(lambda: [run.finished or run.train()], [config.out], lambda: not run.finished)


def _check_options(config: TrainConfig) -> None:
    check_output(config.out)
    if config.strategy not in STRATEGIES:
        raise InputError(
            f"Unknown strategy {config.strategy!r}. Choose from: {listing(STRATEGIES)}."
        )
    unused = (
        "cohort",
        "stale_model",
        "shadow_corpus",
        *["proximal_mu"] * (config.strategy != "fedprox"),
    )
    if idle := config.changed(*unused):
        raise InputError(f"This training has no use for {listing(idle)}.")
    if (config.out / "model").exists() and not (config.out / TRAINED_ON).exists():
        raise InputError(f"{config.out / 'model'} is not from `fedasr train`. Give another --out.")
    if str(config.model) == str((config.out / "model").resolve()):
        raise InputError("To train that model further, give another --out.")


def _cohort(config: TrainConfig) -> int:
    """Of the secure sums. Distributed DP needs one, which by default is the whole round."""
    steps = {stage_name(part): str(part) for part in split_spec(config.defense)}
    cohort = parse_channel(steps.get("secure-agg", "")).cohort
    if shared := steps.get("distributed-dp"):
        own = parse_options(shared.partition(":")[2]).get("cohort", "")
        return cohort if cohort > 1 else max(config.per_round, int(own) if own.isdecimal() else 1)
    if cohort > config.per_round:
        raise InputError(f"That defense needs --per-round {cohort} or more.")
    return cohort


def _audits(config: TrainConfig, runtime: Runtime, channel: Channel, summed: int) -> Request:
    """Smaller than an audit's default, as they run several times."""
    if config.attribute.strip().lower() == "none":
        return Request([], {})
    own = config.audit(
        max_per_class=config.max_per_class or max(_AUDITED_A_CLASS, 2 * summed),
        max_per_speaker=config.max_per_speaker or 2 * config.utterances,
    )
    try:
        return prepare_request(own, runtime.source, channel)
    except InputError as error:
        if config.changed("attribute", "attack", "server", "where", "classes"):
            raise
        return Request([], {"the leakage": error.problems[0]})


@dataclass(frozen=True)
class _Run:
    config: TrainConfig
    runtime: Runtime
    model: Model
    channel: Channel
    guarantee: Guarantee | None
    """The one that holds against the audits' server."""
    split: UtilitySplit
    dealt: Dealt
    turns: Turns
    request: Request

    @cached_property
    def finished(self) -> Training | None:
        """The same training's result, if the folder has it. A user's code may have changed."""
        with suppress(InputError):
            earlier = Training.load(self.config.out)
            is_same = isinstance(earlier, Training) and earlier.inputs == self._inputs
            if is_same and not self.config.plugins and (self.config.out / "model").is_dir():
                return earlier
        return None

    def train(self) -> Training:
        config, start, guarantee = self.config, self._start, self.channel.guarantee
        # The model, and a checkpoint with Adam's two moments beside the one that it replaces.
        check_disk_for(config.out, start.sent.weights, copies=7)
        every = config.audit_every or -(-config.rounds // 2)
        curve = Curve(
            lambda number: number % every == 0 or number == config.rounds,
            self._word_errors,
            self.request.audits,
            self.runtime,
        )
        checkpoint = Checkpoint(
            config.out / f"checkpoint-{self._inputs[:8]}.safetensors", self._inputs
        )
        final = Federation(
            self.model,
            start,
            config.rounds,
            taking_turns(self.turns),
            self.runtime.engine,
            strategy=self._strategy(),
            least_replies=guarantee.cohort if guarantee else 1,
            checkpoint=checkpoint,
            progress=self.runtime.progress,
        ).run([curve])
        result = self._result(final, curve.measured)
        self._write(final, result)
        checkpoint.path.unlink(missing_ok=True)
        return result

    @cached_property
    def _start(self) -> Conditions:
        config, hardware = self.config, self.runtime.engine.hardware()
        start = GlobalModel.build(self.model, self.channel, config.seed)
        return Conditions.of(
            config, self.model, start, config.local_training, self.channel, hardware
        )

    @cached_property
    def _inputs(self) -> str:
        options = self.config.model_dump(mode="json", exclude=_HOW_IT_RUNS)
        scored = [self.split.test, *self.dealt.held_back, *self.split.held_out]
        audited = [
            [(s.speaker, s.content, audit.question.group_of(i)) for i, s in enumerate(samples)]
            for audit in self.request.audits
            for samples in [audit.plan.samples]
        ]
        speech = [[(u.recording.digest, u.text) for u in spoken] for spoken in scored]
        return digest(self._start.key(self.turns.identity), options, speech, audited)

    def _strategy(self) -> Strategy:
        config, kind = self.config, STRATEGIES[self.config.strategy]
        rule = ServerRule(rate=config.server_rate or kind.usual_rate, decays=config.server_decay)
        strategy = kind(lambda number: rule.rate_in(number, config.rounds))
        if isinstance(strategy, FedProx):
            strategy.mu = config.proximal_mu
        return strategy

    def _word_errors(self, weights: GlobalModel) -> WordErrors:
        network, hardware = self._start.for_scoring(self.model, weights)
        return word_errors(network, self.model, self.split.test, hardware)

    def _losses(self, final: GlobalModel, speech: Sequence[CheckedUtterance]) -> list[np.ndarray]:
        start, progress = self._start, self.runtime.progress
        return [
            losses_of(each, self.model, start, speech, progress) for each in (start.sent, final)
        ]

    def _result(self, final: GlobalModel, measured: Measured) -> Training:
        config, guarantee, first, last = self.config, self.guarantee, measured.first, measured.last
        assert first
        assert last
        membership = find_members(
            self.dealt,
            self.turns,
            config.rounds,
            self.split.held_out,
            lambda speech: self._losses(final, speech),
            config.seed,
            trained.separation if (trained := self.channel.guarantee) else None,
        )
        return Training(
            wer_untrained=first.rate,
            wer=last.rate,
            gain_ci95=first.interval(minus=last),
            metric=last.metric,
            test_speakers=len(set(last.speakers)),
            test_words=sum(last.words),
            rounds=measured.rounds,
            membership=membership,
            guarantee=guarantee,
            bound=guarantee.bound(0.5) if guarantee else None,
            warnings=[
                *(*self.split.warnings, *self.channel.void_claims),
                *(f"{counted(n, 'update')} failed: {why}." for why, n in measured.failures.items()),
                *(f"Not tested: {name}. {why}" for name, why in self.request.not_tested.items()),
            ],
            synthetic=self.split.synthetic,
            config=config.record(),
            command=config.command_line(),
            model_hash=final.hash,
            inputs=self._inputs,
        )

    def _write(self, final: GlobalModel, result: Training) -> None:
        """An earlier model moves to `earlier/N` with its result, and is never overwritten."""
        config, used = self.config, self.turns.used(self.config.rounds)
        speakers = {own[0].speaker for own, n in zip(self.turns.speakers, used, strict=True) if n}
        tuned = read_provenance(str(config.model))
        speakers |= {*trained_speakers(str(config.model)), *(tuned.speakers if tuned else ())}
        record = TrainedOn(speakers=sorted(speakers))
        set_aside(config.out)
        write_private(config.out / TRAINED_ON, record.model_dump_json(indent=2))
        save_model(
            config.out / "model",
            self.model,
            final.network(self.model, self.channel, config.seed),
            {},
        )
        write_report(config.out, result)
