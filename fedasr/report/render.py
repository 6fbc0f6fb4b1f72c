"""The third stage: a result becomes a page, and gets the words that it stores."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel

from fedasr.reasons import Reason
from fedasr.report import (
    defenses,
    findings,
    recommendation,
    repeats,
    reproduction,
    training,
    verification,
)
from fedasr.report.page import Page
from fedasr.report.reasons import worded
from fedasr.report.wording import proviso_of
from fedasr.results.base import Report
from fedasr.results.defenses import Comparison
from fedasr.results.findings import Notes, RoundResult
from fedasr.results.summaries import TrainingResult
from fedasr.statistics.verdict import Score

_Result = TypeVar("_Result", bound=Report)

_WRITERS: dict[str, tuple[Callable[[Any], Page], Any]] = {
    "stopped": (findings.stopped_page, findings.stopped_headline),
    "overview": (findings.overview_page, None),
    "training": (training.page, training.headline),
    "verification": (verification.page, verification.headline),
    "comparison": (defenses.comparison_page, defenses.comparison_headline),
    "recommendation": (recommendation.page, recommendation.headline),
    "repeats": (repeats.page, None),
    "reproduction": (reproduction.page, None),
}
"""Each kind's page and headline. Any other kind is the findings on one question."""
_FINDINGS = findings.page, findings.headline


def render(result: Report) -> Page:
    page, _ = _WRITERS.get(result.kind, _FINDINGS)
    return page(described(result))


def described(result: _Result) -> _Result:
    """Returns a copy in which the codes have their words, and each result has its headline.

    The words that a result already has stay, as those of earlier releases have no codes.
    """
    result = result.model_copy(deep=True)
    _describe(result)
    return result


def _describe(part: Any) -> None:
    """The parts come first, as a headline quotes their words."""
    if isinstance(part, Score):
        part.causes = _with_words(part.causes, part.reasons)
    elif isinstance(part, BaseModel | dict | list):
        for each in part if isinstance(part, list) else dict(part).values():
            _describe(each)
    if isinstance(part, Notes):
        part.doubts = _with_words(part.doubts, part.reasons)
        part.warnings = _with_words(part.warnings, part.caveats)
    if isinstance(part, RoundResult):
        part.provisos |= {name: proviso_of(found) for name, found in part.confounders.items()}
    if isinstance(part, TrainingResult):
        part.warnings = list(dict.fromkeys([*part.warnings, *training.notes_by_round(part.rounds)]))
    if isinstance(part, Comparison) and part.scale:
        part.priced = defenses.priced(part.scale)
    if isinstance(part, Report) and getattr(part, "headline", None) == "":
        _, headline = _WRITERS.get(part.kind, _FINDINGS)
        part.headline = headline(part)  # type: ignore[attr-defined]


def _with_words(sentences: Sequence[str], reasons: Sequence[Reason]) -> list[str]:
    return list(dict.fromkeys([*sentences, *map(worded, reasons)]))
