"""The options of the studies. They load no heavy library, as `--help` needs them."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator

from fedasr.corpora.reading import takes_columns
from fedasr.defenses.deployment import Deployment
from fedasr.defenses.grammar import parse_spec
from fedasr.errors import InputError, listing
from fedasr.options import base
from fedasr.options.audit import AuditConfig
from fedasr.options.base import AnyCase, Count, Engine, Names, Options, Rate
from fedasr.options.lists import split_commas
from fedasr.plugins import Choice, Given
from fedasr.training.local_training import LocalTraining

Devices = Annotated[int, Field(ge=1, le=10**10)]
Rounds = Annotated[int, Field(ge=1, le=10**6)]
Share = Annotated[float, Field(ge=0, lt=1)]
KindName = Annotated[
    Literal["biases", "subspace", "adapters", "encoder", "decoder", "all"], AnyCase
]
_TEST_UTTERANCES = (
    "At most this many for the WER, and a third as many for validation. "
    "Default: enough for 2,000 words."
)


def _deployment(devices: int, per_round: int, rounds: int, **shares: float) -> Deployment:
    if per_round > devices:
        raise InputError(f"--per-round is {per_round:,}, but there are only {devices:,} --devices.")
    return Deployment(devices=devices, per_round=per_round, rounds=rounds, **shares)


def _candidates(value: Any) -> tuple[str | tuple[Choice, ...], ...]:
    """Flower's run config holds them as one text. A list in the list is one defense."""
    taken: dict[str, Given] = {}
    listed = split_commas(value) if isinstance(value, str) else value
    return tuple(base.as_defenses(each, taken) or "none" for each in listed)


class _Study(AuditConfig):
    def audit(self, **changes: object) -> AuditConfig:
        if not any(map(takes_columns, super().corpora)):
            changes = {"columns": (), **changes}
        shared = {key: value for key, value in self if key in AuditConfig.model_fields}
        if "permutations" not in self.given:
            del shared["permutations"]
        return AuditConfig(**shared | changes)


class TrainConfig(_Study):
    """The options that choose speakers and attacks are for the audits during the training."""

    command: ClassVar[str] = "train"

    attribute: str = Field(
        "", description="The questions to ask as it trains, or none. Default: all that it can."
    )
    lr: Rate | None = Field(None, description="Learning rate: 5e-5 for adamw, 1e-3 for sgd.")
    rounds: int = Field(ge=0, le=100_000, description="How many rounds to train.")
    per_round: Count | None = Field(
        None,
        description="How many devices train in a round. A device is a speaker. A Flower strategy "
        "picks among so many, and by default among all.",
    )
    strategy: base.StrategyName = Field(
        "fedavg", description="fedavg, fedadam, fedprox, or MODULE:NAME of any Flower strategy."
    )
    server_rate: Rate | None = Field(
        None, description="The server's learning rate: 1, and 1e-4 for fedadam."
    )
    server_decay: bool = Field(False, description="Lower that rate in a straight line to zero.")
    proximal_mu: Rate = Field(0.01, description="How hard fedprox pulls a device back to W_g.")
    audit_every: Count | None = Field(
        None, description="Measure after every so many rounds. Default: halfway, and at the end."
    )
    test_utterances: Count | None = Field(None, description=_TEST_UTTERANCES)

    @property
    def local_training(self) -> LocalTraining:
        """An audit's default rate is the paper's, which trains too slowly."""
        return self.audit().local_training

    def audit(self, **changes: object) -> AuditConfig:
        lr = self.lr or (5e-5 if self.optimizer == "adamw" else None)
        return super().audit(**{"rounds": 1, "lr": lr, "strategy": "fedavg"} | changes)


class CompareConfig(_Study):
    command: ClassVar[str] = "compare"

    candidates: Annotated[
        tuple[str | tuple[Choice, ...], ...],
        PlainValidator(_candidates),
        PlainSerializer(lambda each: [*map(base.spec_of, each)]),
    ] = Field((), description="The defenses to compare.")
    engine: Engine = Field("local", description="local, or flower to run it all through Flower.")
    utility_corpus: base.CorpusSpec | None = Field(
        None, description="Train and measure WER on this corpus. Default: the audited one."
    )
    training_rounds: Count = Field(10, le=10_000, description="Rounds of training for the WER.")
    clients_per_round: Count = Field(4, description="Speakers in each of those rounds.")
    server_rates: Annotated[tuple[Rate, ...], BeforeValidator(split_commas)] = Field(
        (1.0, 3.0, 10.0),
        min_length=1,
        description="Factors on the mean update. Validation speakers choose one for each defense.",
    )
    devices: Devices | None = Field(None, description="Scale to a deployment of so many devices.")
    per_round: Devices | None = Field(None, description="The deployment's devices a round.")
    deployed_rounds: Rounds | None = Field(
        None, description="The deployment's rounds. Default: the training rounds."
    )
    test_utterances: Count | None = Field(None, description=_TEST_UTTERANCES)
    limit: float = Field(
        0.15, gt=0, le=0.499, description="How far above chance an attack's interval may reach."
    )

    @property
    def deployment(self) -> Deployment | None:
        if not (self.devices or self.per_round or self.deployed_rounds):
            return None
        if not (self.devices and self.per_round):
            raise InputError("A deployment takes both --devices and --per-round.")
        rounds = self.deployed_rounds or self.training_rounds
        return _deployment(self.devices, self.per_round, rounds)

    @property
    def corpora(self) -> list[str]:
        return [*super().corpora, *filter(None, [self.utility_corpus])]

    @property
    def plugins(self) -> list[Choice]:
        own = [code for each in self.candidates for code in parse_spec(each).own_code]
        return [*super().plugins, *own]

    def for_utility(self, **changes: object) -> AuditConfig:
        corpus = self.utility_corpus or self.corpus
        return self.audit(corpus=corpus, columns=self.columns, **changes)

    def _as_flags(self) -> Iterable[tuple[str, Any]]:
        flags = dict(super()._as_flags())
        defenses = [("defense", spec) for spec in flags.pop("candidates", ())]
        return [*flags.items(), *defenses]


class RecommendConfig(Options):
    command: ClassVar[str] = "recommend"

    engine: Engine = Field("local", description="local, or flower to train through Flower.")
    devices: Devices = Field(description="How many devices take part in all.")
    per_round: Count = Field(le=10**6, description="How many of them in each round.")
    rounds: Rounds = Field(description="How many rounds.")
    limit: float = Field(
        0.15, ge=0.001, le=0.499, description="How far above 0.5 any attack's accuracy may be."
    )
    dropouts: Share = Field(
        0.1, description="The share of a round's devices that is lost, on average."
    )
    colluding: Share | None = Field(
        None,
        description="The share of a round that may collude with the server.  [default: 0.05, "
        "rounded down to whole devices]",
    )
    utterances: Count | None = Field(
        None, le=1000, description="The utterances in one update.  [default: up to 10]"
    )
    train: Annotated[tuple[KindName, ...], BeforeValidator(split_commas)] = Field(
        ("biases", "subspace"),
        min_length=1,
        description="What to try training: biases, subspace, adapters, encoder, decoder, all.",
    )
    public_corpus: base.CorpusSpec = Field(
        "demo-pairs",
        description="Public speech: for the subspaces, and as a baseline without private speech.",
    )
    simulated_updates: Annotated[int, Field(ge=4, le=10**6)] | None = Field(
        None,
        description="Updates in a final training.  [default: one an utterance, 256 to 1,024]",
    )
    repeats: Count = Field(1, le=20, description="Seeds of each recipe's final training.")
    test_utterances: Count | None = Field(None, description=_TEST_UTTERANCES)

    @property
    def deployment(self) -> Deployment:
        usual = self.per_round // 20 / self.per_round
        colluding = usual if self.colluding is None else self.colluding
        if self.dropouts + colluding >= 1:
            raise InputError("--dropouts and --colluding together leave no honest device.")
        shares = {"dropouts": self.dropouts, "colluding": colluding}
        return _deployment(self.devices, self.per_round, self.rounds, **shares)


class ReproduceConfig(base.Validated):
    out: base.Folder = Field(description="The folder for the results.")
    saa: Path | None = Field(None, description="The Speech Accent Archive's folder.")
    ravdess: Path | None = Field(None, description="RAVDESS's folder.")
    torgo: Path | None = Field(None, description="TORGO's folder.")
    wer_corpus: base.CorpusSpec | None = Field(
        None, description="Speech with other text, for the WER around fine-tuning."
    )
    wer_utterances: Count = Field(300, description="At most this many of its utterances.")
    model: Names = Field(
        (), description="Default: the paper's three. All but table1 use the first alone."
    )
    max_per_class: Count | None = Field(None, description="Run with fewer speakers, for speed.")
    epochs: Count = Field(1, description="Epochs of fine-tuning. The paper gives no number.")

    def corpus(self, name: str) -> str | None:
        folder = getattr(self, name)
        return folder and f"{name}:{folder.expanduser().resolve()}"


def from_run_config(values: Mapping[str, object]) -> Options:
    """Reads Flower's flat keys, in which "" stands for the default."""
    given = {key.replace("-", "_"): value for key, value in values.items() if value != ""}
    known = AuditConfig, TrainConfig, CompareConfig, RecommendConfig
    kinds = {kind.command: kind for kind in known}
    if (command := str(given.pop("command", "audit")).strip().lower()) not in kinds:
        raise InputError(f"command is {command!r}. Choose from: {listing(kinds)}.")
    if command == "compare" and "defense" in given and "candidates" not in given:
        # A comma before `key=` is inside a defense.
        given["candidates"] = re.split(r",(?!\s*[\w-]+=)", str(given.pop("defense")))
    return kinds[command](**given)
