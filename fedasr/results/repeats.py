"""The result of one call under several seeds."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev
from typing import Generic, Literal, TypeVar, get_args

from fedasr.results.base import Measurement, Nested, Record, Report
from fedasr.statistics.verdict import Verdict

_Run = TypeVar("_Run", bound=Report)


@dataclass(frozen=True)
class Spread:
    """A spread gathers one row of a result under all seeds."""

    names: Mapping[str, str]
    values: Mapping[str, Sequence[float]]
    """This has each figure's values, under the seeds that gave one."""
    seeds: int
    verdicts: Counter[str]
    """This counts the seeds by verdict. It is empty for a row without one, such as a baseline's."""

    def mean(self, figure: str) -> float:
        return fmean(values) if (values := self.values[figure]) else math.nan

    def deviation(self, figure: str) -> float:
        return stdev(values) if len(values := self.values[figure]) > 1 else math.nan

    @property
    def record(self) -> Record:
        numbers: dict[str, float | None] = {}
        for name in self.values:
            numbers |= {f"{name}_mean": self.mean(name), f"{name}_std": self.deviation(name)}
        counts = {
            verdict.replace(" ", "_"): self.verdicts[verdict] if self.verdicts else None
            for verdict in get_args(Verdict)
        }
        return Measurement(self.names, numbers, {"seeds": self.seeds, **counts}).record


class Repeats(Report, Generic[_Run]):
    """Repeats hold the results of one call under several seeds.

    They have no verdict of their own: the best of several seeds would overstate what leaks.
    """

    kind: Literal["repeats"] = "repeats"
    runs: dict[int, Nested[_Run]]
    """This has each seed's result, which is also in the folder `seed-N`."""

    def summary(self) -> list[Record]:
        """Returns rows that have each figure's mean and standard deviation over the seeds."""
        return [spread.record for spread in self.spreads()]

    def measurements(self) -> Iterator[Measurement]:
        for seed, run in self.runs.items():
            yield from (replace(m, details={**m.details, "seed": seed}) for m in run.measurements())

    def spreads(self) -> list[Spread]:
        alike = defaultdict(list)
        for row in (row for run in self.runs.values() for row in run.measurements()):
            alike[tuple(row.names.items())].append(row)
        return list(map(_spread, alike.values()))


def _spread(rows: Sequence[Measurement]) -> Spread:
    names = dict.fromkeys(name for row in rows for name in row.figures)
    values = {n: [v for row in rows if (v := row.figures.get(n)) is not None] for n in names}
    verdicts = Counter(str(row.details["verdict"]) for row in rows if row.details.get("verdict"))
    return Spread(rows[0].names, values, len(rows), verdicts)
