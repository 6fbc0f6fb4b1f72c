"""What a question is: the truth that it needs, and how it is answered from a capture."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from attacks.catalog import AttackSuite
from fedasr.capture import Capture
from fedasr.errors import AuditError, InputError, counted, listing
from fedasr.hardware.machine import Hardware
from fedasr.models.model import Model
from fedasr.options.records import Shadows, Speech
from fedasr.planning.plan import Plan, Selector, Truth
from fedasr.planning.sources import Source
from fedasr.progress import Progress
from fedasr.reasons import because
from fedasr.report.tables import Table
from fedasr.results.findings import Findings
from fedasr.statistics.splits import Observations
from fedasr.statistics.verdict import MOST_LOST, SIGNIFICANCE, Score
from server.questions.selection import Selection

Planner = Callable[[Selector], Plan]
_Result = TypeVar("_Result", bound=Findings)
_Work = TypeVar("_Work")


@dataclass(frozen=True)
class Answer:
    result: Findings
    predictions: Table
    files: Mapping[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class Question(ABC):
    """A question is something that a server may try to learn from the updates, with its attacks."""

    family: ClassVar[str]
    """The key of its attacks in `attacks.catalog.FAMILIES`."""
    unused_options: ClassVar[tuple[str, ...]] = ()
    learns_from_shadows: ClassVar[bool] = True
    needs_model: ClassVar[bool] = False
    rounds_needed: ClassVar[int] = 1
    """How many rounds of a user's app it takes."""
    usual_server: ClassVar[str] = "honest"

    attacks: AttackSuite
    permutations: int = 999
    seed: int = 0
    folds: int = 6
    """Into so many the senders are split, unless a plan has split them."""
    model: Model | None = None
    hardware: Hardware | None = None

    @staticmethod
    @abstractmethod
    def planner(speech: Speech, shadows: Shadows, source: Source) -> Planner:
        """Check the corpus without opening any audio. The planner then picks the speech."""

    @staticmethod
    def read_truth(table: Speech, capture: Capture) -> Truth:
        """For a user's app. The corpus of `table` is their file of labels, or is empty."""
        raise InputError(f"The {table.attribute} cannot be asked of a capture.")

    @abstractmethod
    def working_bytes(
        self, plan: Plan, attacks: int, featurizers: int, layers: int, copies: int
    ) -> int:
        """The memory that scoring takes beside the features, with so many copies of each shadow."""

    @abstractmethod
    def answer(self, seen: Selection, progress: Progress) -> Answer:
        """Run the attacks, and score them against the truth."""


def bound_of(seen: Selection, chance: float = 0.5) -> float | None:
    guarantee = seen.capture.circumstances.guarantee
    return guarantee.bound(chance) if guarantee else None


def result_of(
    kind: type[_Result],
    seen: Selection,
    by_kind: Mapping[str, Mapping[str, Score]],
    chance: float = 0.5,
    /,
    **own: Any,
) -> _Result:
    given, evidence, plan = seen.capture.circumstances, seen.evidence, seen.plan
    found: dict[str, Any] = {
        "bound": bound_of(seen, chance),
        "reasons": evidence.reasons,
        "caveats": [*given.caveats, *seen.caveats],
        "hardly_trained": evidence.unmoved > MOST_LOST,
        "skipped": seen.skipped(),
        "incidents": seen.incidents(),
    }
    if plan:
        found |= {"warnings": [*given.warnings, *plan.notes], "synthetic": plan.synthetic}
    else:
        found["run"] = given.run.model_copy(update={"failed": seen.failed})
    return kind.of(given.model_copy(update=found), by_kind, chance=chance, **own)


def left_too_few(plan: Plan, flaw: str) -> AuditError:
    if not plan.failures:
        return AuditError(f"Through these sums, {flaw}. Add speakers.")
    failed, cause = counted(len(plan.failures), "client"), next(iter(plan.failures.values()))
    return AuditError(f"{failed} failed, and now {flaw}. The first: {cause}.")


def doubt_telling_metrics(seen: Selection, scores: Mapping[str, Score]) -> None:
    """A reply's metrics are read one by one. If one gives the answer, nothing is cleared."""
    if names := [name for name, score in scores.items() if score.p_value < SIGNIFICANCE]:
        seen.doubts.append(because("telling-metrics", names=listing(names)))


def with_each_kind(
    observations: Mapping[str, Sequence[Observations]],
    work: Callable[[Sequence[Observations]], _Work],
) -> dict[str, _Work]:
    """Kinds of shadows that turn out to be the same updates share the work."""
    done: dict[str, _Work] = {}
    for kind, rounds in observations.items():
        alike = [other for other in done if observations[other] == rounds]
        done[kind] = done[alike[0]] if alike else work(rounds)
    return done


def read_off(seen: Selection, attacks: AttackSuite, keys: Sequence[str]) -> dict[str, Any]:
    return {
        name: attacks.featurizers[id_].interpret(seen.capture.load(keys, id_).values)
        for name, (id_,) in attacks.members.items()
    }


def sources_of(plan: Plan) -> list[str]:
    return ["; ".join(u.name for u in sample.utterances) for sample in plan.samples]
