"""The third stage: a result becomes a page, and gets the words that it stores."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel

from fedasr.reasons import Reason
from fedasr.report import defenses, findings, recommendation, repeats, reproduction, training
from fedasr.report.page import Page
from fedasr.report.reasons import worded
from fedasr.report.wording import proviso_of
from fedasr.results.base import Report
from fedasr.results.defenses import Comparison
from fedasr.results.findings import Findings, Notes, RoundResult
from fedasr.results.training import TrainingResult
from fedasr.statistics.verdict import Score

_Result = TypeVar("_Result", bound=Report)

_PAGES: dict[str, Callable[[Any], Page]] = {
    "stopped": findings.stopped_page,
    "overview": findings.overview_page,
    "training": training.page,
    "verification": defenses.verification_page,
    "comparison": defenses.comparison_page,
    "recommendation": recommendation.page,
    "repeats": repeats.page,
    "reproduction": reproduction.page,
}
_HEADLINES: dict[str, Callable[[Any], str]] = {
    "stopped": findings.stopped_headline,
    "training": training.headline,
    "verification": defenses.verification_headline,
    "comparison": defenses.comparison_headline,
    "recommendation": recommendation.headline,
}


def render(result: Report) -> Page:
    """Returns the result's page, for the browser, the terminal and a notebook alike."""
    page = findings.page if isinstance(result, Findings) else _PAGES[result.kind]
    return page(described(result))  # type: ignore[arg-type]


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
        headline = findings.headline if isinstance(part, Findings) else _HEADLINES[part.kind]
        part.headline = headline(part)  # type: ignore[attr-defined, arg-type]


def _with_words(sentences: Sequence[str], reasons: Sequence[Reason]) -> list[str]:
    return list(dict.fromkeys([*sentences, *map(worded, reasons)]))
