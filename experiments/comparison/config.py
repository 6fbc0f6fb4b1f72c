"""The options of a comparison: those of an audit, and those of the training that is priced."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from fedasr.config import AnyCase, AuditConfig, CorpusSpec, Count, Rate, split_commas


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
        return AuditConfig(**(self.model_dump(include=set(AuditConfig.model_fields)) | changes))
