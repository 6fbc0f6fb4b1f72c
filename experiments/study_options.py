"""The options of the studies. They load no heavy library, as `--help` needs them."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from fedasr.config import (
    AnyCase,
    AuditConfig,
    CorpusSpec,
    Count,
    Folder,
    Names,
    Rate,
    Validated,
    split_commas,
)
from fedasr.corpora.reading import takes_columns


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
    test_utterances: Count = Field(
        200, description="At most this many for the WER, and a third as many for validation."
    )
    limit: float = Field(
        0.15, gt=0, lt=1, description="How far above chance an attack's interval may reach."
    )

    def audit(self, **changes: object) -> AuditConfig:
        if not any(map(takes_columns, self.corpora)):
            changes = {"columns": (), **changes}
        return AuditConfig(**(self.model_dump(include=set(AuditConfig.model_fields)) | changes))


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
