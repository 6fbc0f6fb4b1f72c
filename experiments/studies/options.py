"""The options of the studies. They load no heavy library, as `--help` needs them."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from fedasr.corpora.reading import takes_columns
from fedasr.defenses.deployment import Deployment
from fedasr.errors import InputError
from fedasr.options.audit import (
    AnyCase,
    AuditConfig,
    CorpusSpec,
    Count,
    Folder,
    ModelName,
    Names,
    Rate,
    Validated,
    split_commas,
)

Devices = Annotated[int, Field(ge=1, le=10**10)]
Rounds = Annotated[int, Field(ge=1, le=10**6)]
_TEST_UTTERANCES = (
    "At most this many for the WER, and a third as many for validation. "
    "Default: enough for 2,000 words."
)


def _deployment(devices: int, per_round: int, rounds: int, **shares: float) -> Deployment:
    if per_round > devices:
        raise InputError(f"--per-round is {per_round:,}, but there are only {devices:,} --devices.")
    return Deployment(devices=devices, per_round=per_round, rounds=rounds, **shares)


class CompareConfig(AuditConfig):
    engine: Annotated[Literal["flower", "local"], AnyCase] = Field(
        "local", description="For the audits. Only local shares a training pass between defenses."
    )
    utility_corpus: CorpusSpec | None = Field(
        None, description="Train and measure WER on this corpus. Default: the audited one."
    )
    training_rounds: Count = Field(10, le=10_000, description="Rounds of training for the WER.")
    clients_per_round: Count = Field(4, description="Speakers in each of those rounds.")
    server_rates: Annotated[tuple[Rate, ...], BeforeValidator(split_commas)] = Field(
        (1.0, 3.0, 10.0),
        min_length=1,
        description="Factors on the mean update. Validation speakers choose one for each defense.",
    )
    devices: Devices | None = Field(None, description="Price a deployment of so many devices.")
    per_round: Devices | None = Field(None, description="Its devices in each round.")
    deployed_rounds: Rounds | None = Field(
        None, description="Its rounds. Default: the training rounds."
    )
    test_utterances: Count | None = Field(None, description=_TEST_UTTERANCES)
    limit: float = Field(
        0.15, gt=0, lt=1, description="How far above chance an attack's interval may reach."
    )

    @property
    def deployment(self) -> Deployment | None:
        if not (self.devices or self.per_round or self.deployed_rounds):
            return None
        if not (self.devices and self.per_round):
            raise InputError("A deployment takes both --devices and --per-round.")
        rounds = self.deployed_rounds or self.training_rounds
        return _deployment(self.devices, self.per_round, rounds)

    def for_utility(self, **changes: object) -> AuditConfig:
        return self.audit(
            corpus=self.utility_corpus or self.corpus, columns=self.columns, **changes
        )

    def audit(self, **changes: object) -> AuditConfig:
        if not any(map(takes_columns, self.corpora)):
            changes = {"columns": (), **changes}
        return AuditConfig(**(self.model_dump(include=set(AuditConfig.model_fields)) | changes))


Share = Annotated[float, Field(ge=0, lt=1)]
KindName = Annotated[
    Literal["biases", "subspace", "adapters", "encoder", "decoder", "all"], AnyCase
]


def _as_in_audit(name: str) -> Any:
    """Its default and its help. `AuditConfig` checks the value."""
    field = AuditConfig.model_fields[name]
    return Field(field.default, description=field.description)


class RecommendConfig(Validated):
    corpus: CorpusSpec = Field(description="Speech like that of the devices, as for audit.")
    devices: Devices = Field(description="How many devices take part in all.")
    per_round: Count = Field(le=10**6, description="How many of them in each round.")
    rounds: Rounds = Field(description="How many rounds.")
    out: Folder = _as_in_audit("out")
    limit: float = Field(
        0.15, ge=0.001, le=0.499, description="How far above one half any attack may be right."
    )
    dropouts: Share = Field(0.0, description="The share of a round's devices that may drop out.")
    colluding: Share = Field(0.0, description="The share that may collude with the server.")
    model: ModelName = _as_in_audit("model")
    language: str = _as_in_audit("language")
    columns: Names = _as_in_audit("columns")
    utterances: Count = Field(1, le=1000, description="That a device trains on for one update.")
    train: Annotated[tuple[KindName, ...], BeforeValidator(split_commas)] = Field(
        ("biases", "subspace"),
        min_length=1,
        description="What to try training: biases, subspace, adapters, encoder, decoder, all.",
    )
    public_corpus: CorpusSpec = Field(
        "demo-pairs", description="Speech of other speakers, from which to take the subspace."
    )
    simulated_updates: int = Field(
        256, ge=4, le=10**6, description="In each final training. The search takes a quarter."
    )
    repeats: Count = Field(1, le=20, description="Seeds of the recipe's final training.")
    test_utterances: Count | None = Field(None, description=_TEST_UTTERANCES)
    precision: str = _as_in_audit("precision")
    device: str = _as_in_audit("device")
    threads: int | None = _as_in_audit("threads")
    seed: int = _as_in_audit("seed")

    @property
    def deployment(self) -> Deployment:
        if self.dropouts + self.colluding >= 1:
            raise InputError("--dropouts and --colluding together leave no honest device.")
        shares = {"dropouts": self.dropouts, "colluding": self.colluding}
        return _deployment(self.devices, self.per_round, self.rounds, **shares)

    def audit(self) -> AuditConfig:
        """What the simulated clients need to know."""
        shared = set(AuditConfig.model_fields) - {"rounds"}
        return AuditConfig(**self.model_dump(include=shared))


PASSED_ON = ("precision", "engine", "device", "workers", "gpu_share", "threads", "seed")
"""The options that every audit of a reproduction gets."""


class ReproduceConfig(Validated):
    out: Folder = Field(description="The folder for the results.")
    saa: Path | None = Field(None, description="The Speech Accent Archive's folder.")
    ravdess: Path | None = Field(None, description="RAVDESS's folder.")
    torgo: Path | None = Field(None, description="TORGO's folder.")
    wer_corpus: CorpusSpec | None = Field(
        None, description="Speech with other text, for the WER around fine-tuning."
    )
    wer_utterances: Count = Field(300, description="At most this many of its utterances.")
    model: Names = Field(
        (), description="Default: the paper's three. All but table1 use the first alone."
    )
    max_per_class: Count | None = Field(None, description="Run with fewer speakers, for speed.")
    epochs: Count = Field(1, description="Of the fine-tuning. The paper does not give it.")

    def corpus(self, name: str) -> str | None:
        folder = getattr(self, name)
        return folder and f"{name}:{folder.expanduser().resolve()}"
