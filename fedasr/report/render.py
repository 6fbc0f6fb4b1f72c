"""The third stage: a result becomes a page, and gets the words that it stores."""

from collections.abc import Sequence
from typing import Any, TypeVar

from fedasr.reasons import Reason
from fedasr.report.page import Page
from fedasr.report.reasons import worded
from fedasr.report.report import Report

_Result = TypeVar("_Result", bound=Report)


def render(result: Report) -> Page:
    return result.page()


def described(result: _Result) -> _Result:
    """Returns a copy whose `headline`, `causes`, `doubts` and `warnings` have their words."""
    copy: Any = result.model_copy(deep=True)
    if hasattr(copy, "best_attack"):
        for scores in (copy.attacks, copy.stale_attacks, copy.adaptive_attacks, copy.baselines):
            for score in scores.values():
                score.causes = _with_words(score.causes, score.reasons)
        copy.doubts = _with_words(copy.doubts, copy.reasons)
        copy.warnings = _with_words(copy.warnings, copy.caveats)
        copy.headline = " ".join([copy.claim, copy.advice, *copy._grounds()])
    return copy


def _with_words(sentences: Sequence[str], reasons: Sequence[Reason]) -> list[str]:
    return list(dict.fromkeys([*sentences, *map(worded, reasons)]))
