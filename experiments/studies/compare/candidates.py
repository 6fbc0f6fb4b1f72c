"""The defenses of a comparison, and which of them are worth their price."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from fedasr.defenses.grammar import NONE, parse_options, split_spec
from fedasr.defenses.specs import parse_channel
from fedasr.errors import InputError, Problems
from fedasr.options.base import spec_of
from fedasr.plugins.objects import Choice
from fedasr.results.comparison import DefenseResult
from fedasr.results.findings import DISTINGUISHABLE, Findings
from fedasr.statistics.verdict import OF_THE_MARGIN
from fedasr.statistics.wer import WordErrors
from fedasr.storage.files import absolute_model

MOST_CANDIDATES = 100
_NUMBER = r"-?[\d.]+(?:e[-+]?\d+)?"
_SWEEP = re.compile(rf"(?<==)({_NUMBER}(?:\|{_NUMBER})+)", re.IGNORECASE)


@dataclass(frozen=True)
class Candidate:
    spec: str
    """As the user wrote it."""
    steps: tuple[Choice, ...] = ()
    """The defenses of its channel."""
    model: str | None = None
    """A fine-tuned W_g."""


UNDEFENDED = Candidate(NONE)


def parse_candidates(given: Sequence[str | tuple[Choice, ...]]) -> list[Candidate]:
    if not given:
        raise InputError('Name the defenses to compare, as in defense=["clip", "topk"].')
    sweeps = [
        _choices(each.strip()) if isinstance(each, str) else [[each]]
        for each in dict.fromkeys(given)
    ]
    # Counted before any is spelled out: eight sweeps of ten would fill the memory.
    if (count := sum(math.prod(map(len, pieces)) for pieces in sweeps)) > MOST_CANDIDATES:
        raise InputError(f"That is {count:,} defenses, over the limit of {MOST_CANDIDATES}.")
    problems, candidates = Problems(), []
    settings: Iterable[Any] = (one for pieces in sweeps for one in product(*pieces))
    for one in dict.fromkeys("".join(s) if isinstance(s[0], str) else s[0] for s in settings):
        with problems.gather():
            candidates.append(_candidate(one))
    problems.raise_any()
    return candidates


def _choices(spec: str) -> list[list[Any]]:
    """For each piece of a spec, what may stand there."""
    pieces = enumerate(_SWEEP.split(spec))
    return [list(dict.fromkeys(text.split("|"))) if i % 2 else [text] for i, text in pieces]


def _candidate(spec: str | tuple[Choice, ...]) -> Candidate:
    channel, model = [], None
    for part in split_spec(spec):
        name, _, text = str(part).partition(":")
        if name.strip().lower() != "finetuned":
            channel.append(part)
        elif list(options := parse_options(text)) == ["model"]:
            model = absolute_model(options["model"])
        else:
            raise InputError("Write it as in finetuned:model=DIR.")
    parse_channel(channel, cohort=1)
    return Candidate(spec_of(spec), tuple(channel), model)


def meets_limit(audits: Iterable[Findings], limit: float) -> bool:
    """By a proven bound, or by every attack's whole interval and its ranking of the targets."""

    def is_measured(audit: Findings) -> bool:
        kinds = (audit.attacks, audit.adaptive_attacks, audit.stale_attacks)
        # An attack that finds nothing to read has measured nothing.
        own = (audit.adaptive_attacks or audit.attacks).values()
        is_blind = any(set(attack.causes) - OF_THE_MARGIN for attack in own)
        return not (audit.doubts or is_blind) and all(
            attack.ci95[1] <= audit.chance + limit and attack.auc <= 0.5 + limit
            for attacks in kinds
            for attack in attacks.values()
        )

    return all(audit.is_proven(limit) or is_measured(audit) for audit in audits)


def cheapest(errors: Mapping[str, WordErrors]) -> list[str]:
    """The lowest WER first, then those whose paired interval against it reaches zero."""
    ranked = sorted(errors, key=lambda spec: errors[spec].rate)
    return [spec for spec in ranked if errors[spec].interval(minus=errors[ranked[0]])[0] <= 0]


def conclusion(
    winners: Sequence[str], results: Sequence[DefenseResult], untrained: WordErrors, limit: float
) -> str:
    goal = f"every attack within {limit:.2f} of chance"
    if not winners:
        return f"No defense was shown to keep {goal}."
    by_spec = {result.spec: result for result in results}
    first, undefended, metric = by_spec[winners[0]], results[0], untrained.metric
    price = (
        f"{first.wer:.1%}, against {undefended.wer:.1%} undefended and {untrained.rate:.1%} "
        "without any training"
    )
    notes = " That is no better than not training at all." if first.wer >= untrained.rate else ""
    notes += "".join(_grounds(by_spec[spec], limit) for spec in winners)
    if len(winners) == 1:
        return f"The cheapest that keeps {goal} is {first.spec}. Its {metric} is {price}.{notes}"
    return (
        f"These keep {goal}, and the data cannot tell their {metric} apart: {'; '.join(winners)}. "
        f"The lowest is {price}.{notes}"
    )


def _grounds(result: DefenseResult, limit: float) -> str:
    audits = result.audits.values()
    if all(audit.is_proven(limit) for audit in audits):
        return f" For {result.spec} the limit is proven."
    if any((audit.ceiling or 0) >= DISTINGUISHABLE for audit in audits):
        return f" Under {result.spec} the speech still gets through, and only these attacks failed."
    return f" For {result.spec} the limit is measured on these attacks, and not proven."
