"""One call under several seeds."""

from typing import Generic, Literal, TypeVar

from fedasr.results.findings import Record, Report

_Run = TypeVar("_Run", bound=Report)


class Repeats(Report, Generic[_Run]):
    """It has no verdict of its own: the best of several seeds would overstate what leaks."""

    schema_version: Literal[1] = 1
    kind: Literal["repeats"] = "repeats"
    runs: dict[int, _Run]
    """By seed. Each is also in the folder `seed-N`."""

    def summary(self) -> list[Record]:
        """As `rows`, with each figure's mean and standard deviation over the seeds."""
        from fedasr.report.rows import over_seeds

        return [row.record for row in over_seeds(self)]
