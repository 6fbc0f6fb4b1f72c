"""The results on defenses: a comparison of several, and the verification of one."""

import math
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, computed_field

from fedasr.defenses.deployment import Deployment
from fedasr.defenses.guarantee import Guarantee
from fedasr.results.base import Measurement, Nested, Priced, Report, ends
from fedasr.results.findings import Findings, Stopped, details_of
from fedasr.results.summaries import PAPERS_ATTACK
from fedasr.statistics.verdict import Verdict, overall


class Wer(BaseModel):
    value: float
    ci95: tuple[float, float]
    change_ci95: tuple[float, float]
    """This interval is of the difference from undefended training, paired by speaker."""


class Change(BaseModel):
    """A change is a balanced accuracy minus that without a defense, on the same targets."""

    value: float
    ci95: tuple[float, float]


class DefenseResult(BaseModel):
    spec: str
    audits: dict[str, Nested[Findings]]
    stopped: dict[str, Stopped] = {}
    """These questions have no audit, as the devices' guard refused the server's weights."""
    change: dict[str, Change] = {}
    """This is the change of the best attack's score, by attribute."""
    papers_change: dict[str, Change] = {}
    """This is the change of the paper's attack, with adaptive shadows."""
    wer_detail: Wer
    wer_by_class: dict[str, Wer]
    server_rate: float
    validation_wer: dict[float, float]
    """The keys are the server rates that were tried."""
    failed_updates: int
    diverged: bool = False
    """If true, training diverged at every server rate, and the WER counts every word as wrong."""
    bytes_sent: int
    """One update would take this many bytes, if it were encoded compactly."""
    epsilon: float | None
    delta: float | None
    ideal: bool
    """If true, the defense rests on secure aggregation, which is simulated as ideal."""
    meets_limit: bool
    """If true, a proof or the attacks' intervals keep every question within the limit of chance."""
    on_front: bool = False
    """If true, it is a defense, and no other row beats it on both leakage and WER."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Verdict:
        return overall([each.verdict for each in (self.audits | self.stopped).values()])

    @computed_field  # type: ignore[prop-decorator]
    @property
    def attacks(self) -> dict[str, Any]:
        """Returns the attacks' scores on the first attribute."""
        return next((audit.attacks for audit in self.audits.values()), {})

    @computed_field  # type: ignore[prop-decorator]
    @property
    def wer(self) -> float:
        return self.wer_detail.value

    @property
    def leakage(self) -> float:
        """Returns how far the best attack is above chance, on the worst attribute."""
        if self.stopped:
            return math.inf
        return max(audit.best.balanced_accuracy - audit.chance for audit in self.audits.values())


class Scale(BaseModel):
    rounds: int
    clients: int
    deployment: Deployment | None = None
    audits_sum_fewer: bool = False
    """If true, the audits sum fewer updates than the deployment, with the same noise."""
    own_noise: bool = False
    """If true, a user's own defense may add noise, which is not scaled to the deployment."""


class Comparison(Priced):
    """A comparison says what still leaks under each defense, and what each costs in word errors.

        result = fedasr.compare(corpus="a.csv", defense=["clip", "lora"], out="results/compared")
        for defense in result.defenses:
            print(defense.spec, defense.verdict, defense.wer, defense.meets_limit)

    Training without a defense is always priced too, as `undefended`.
    """

    kind: Literal["comparison"] = "comparison"
    limit: float
    """A defense meets the limit if it keeps every attack within this much of chance."""
    cheapest: list[str]
    """These specs meet the limit. The first has the lowest WER, and the others may tie with it."""
    defenses: list[DefenseResult]
    undefended: DefenseResult
    untrained: Wer
    untrained_by_class: dict[str, Wer]
    scale: Scale | None = None
    priced: str = ""
    """This gives the scale in words. Results of 0.3.0 and before have only these."""

    @property
    def by_spec(self) -> dict[str, DefenseResult]:
        return {each.spec: each for each in (self.undefended, *self.defenses)}

    def measurements(self) -> Iterator[Measurement]:
        for spec, defense in self.by_spec.items():
            for attribute, audit in defense.audits.items():
                numbers = {"balanced_accuracy": audit.best.balanced_accuracy, "wer": defense.wer}
                limits = {"bound": audit.bound, "ceiling": audit.ceiling}
                details = details_of(audit.best) | {
                    "verdict": audit.verdict,
                    "chance": audit.chance,
                    "attack": audit.best_attack,
                    "shadows": audit.best.shadows,
                    **ends("wer_ci95", defense.wer_detail.ci95),
                    "untrained_wer": self.untrained.value,
                    "epsilon": defense.epsilon,
                    "bytes_sent": defense.bytes_sent,
                    "meets_limit": defense.meets_limit,
                }
                for kind, attacks in audit.by_shadows.items():
                    score = attacks.get(PAPERS_ATTACK)
                    limits[f"paper_{kind}"] = score.balanced_accuracy if score else None
                changes = {"change": defense.change, "paper_change": defense.papers_change}
                for name, by_attribute in changes.items():
                    if change := by_attribute.get(attribute):
                        details |= {name: change.value, **ends(f"{name}_ci95", change.ci95)}
                    else:
                        details |= dict.fromkeys([name, *ends(f"{name}_ci95", (0, 0))])
                names = {"defense": spec, "attribute": attribute}
                yield Measurement(names, numbers | limits, details)
            for attribute, stopped in defense.stopped.items():
                names = {"defense": spec, "attribute": attribute}
                yield Measurement(names, {"wer": defense.wer}, {"verdict": stopped.verdict})


def pareto_front(points: Sequence[tuple[float, float]]) -> list[bool]:
    return [not any(q != p and q[0] <= p[0] and q[1] <= p[1] for q in points) for p in points]


class Check(BaseModel):
    claim: str
    passed: bool
    finding: str
    conclusive: bool = True
    """If false, the capture shows neither the claim nor a fault, and `finding` says what would."""

    @property
    def outcome(self) -> str:
        if self.passed:
            return "passed"
        return "failed" if self.conclusive else "inconclusive"

    @classmethod
    def unknown(cls, claim: str, finding: str) -> "Check":
        return cls(claim=claim, passed=False, finding=finding, conclusive=False)

    @classmethod
    def of(cls, claim: str, faults: Sequence[str], otherwise: str) -> "Check":
        return cls(claim=claim, passed=not faults, finding=" ".join(faults) or otherwise)


class Verification(Report):
    """A verification says whether a capture shows the protection that a spec states."""

    kind: Literal["verification"] = "verification"
    headline: str = ""
    capture: str
    defense: str
    passed: bool
    summed: bool
    """If true, every update was a sum of at least the spec's cohort. `local-dp` needs no sum."""
    noise_expected: float | None
    """The spec gives this deviation to each value that the server saw: in a sum, to the mean."""
    noise_measured: float | None
    """This is the root mean square of those values, which also hold the clipped updates."""
    values: int
    without_update: int
    checks: list[Check]
    app: str | None = None
    recorded: datetime | None = None
    """These two are the captured app's id, version and hash, and when its run started."""
    guarantee: Guarantee | None = None

    @property
    def verdict(self) -> str:
        if any(check.outcome == "failed" for check in self.checks):
            return "failed"
        return "passed" if self.passed else "inconclusive"

    def rows(self) -> list[dict[str, str | float]]:
        return [check.model_dump() for check in self.checks]
