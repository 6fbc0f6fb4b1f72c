"""The outcome of a comparison of defenses: the schema of its `result.json`."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel

from fedasr.evaluation.verdict import Verdict
from fedasr.result import AttackResult, Result


def pareto_front(points: Sequence[tuple[float, float]]) -> list[bool]:
    """For each point, whether no other is at least as low on both axes and lower on one."""
    return [not any(q != p and q[0] <= p[0] and q[1] <= p[1] for q in points) for p in points]


class Wer(BaseModel):
    value: float
    ci95: tuple[float, float]
    change_ci95: tuple[float, float]
    """Of its difference from undefended training, paired by speaker."""


class DefenseResult(BaseModel):
    spec: str
    verdict: Verdict
    """Over all attributes."""
    attacks: dict[str, AttackResult]
    """On the first attribute."""
    audits: dict[str, Result]
    wer: float
    wer_detail: Wer
    wer_by_class: dict[str, Wer]
    server_rate: float
    validation_wer: dict[float, float]
    """At each server rate that was tried."""
    failed_updates: int
    bytes_sent: int
    """For one update, if it were encoded compactly."""
    epsilon: float | None
    delta: float | None
    ideal: bool
    """It rests on secure aggregation, which is simulated as ideal."""
    meets_limit: bool
    on_front: bool = False

    @property
    def leakage(self) -> float:
        """How far the best adaptive attack is above chance, on the worst attribute."""
        return max(audit.best.balanced_accuracy - audit.chance for audit in self.audits.values())


class Comparison(BaseModel):
    schema_version: Literal[1] = 1
    kind: Literal["comparison"] = "comparison"
    headline: str
    limit: float
    cheapest: list[str]
    """Of the defenses that meet the limit: the lowest WER, and all that cannot be told from it."""
    defenses: list[DefenseResult]
    undefended: DefenseResult
    untrained: Wer
    untrained_by_class: dict[str, Wer]
    test_speakers: int
    test_words: int
    warnings: list[str]
    config: dict[str, Any]
    command: str
