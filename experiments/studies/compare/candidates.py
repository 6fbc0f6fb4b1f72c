"""The defenses of a comparison, and which of them are worth their price."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from fedasr.defenses.specs import NONE, parse_channel, parse_options, split_spec
from fedasr.errors import InputError, Problems
from fedasr.report.wording import LEGIBLE
from fedasr.results.findings import DefenseResult, Findings, TextResult
from fedasr.statistics.wer import WordErrors
from fedasr.storage.files import absolute_model

MOST_CANDIDATES = 100
_NUMBER = r"-?[\d.]+(?:e[-+]?\d+)?"
_SWEEP = re.compile(rf"(?<==)({_NUMBER}(?:\|{_NUMBER})+)", re.IGNORECASE)


@dataclass(frozen=True)
class Candidate:
    spec: str
    """As the user wrote it."""
    channel: str = ""
    model: str | None = None
    """A fine-tuned W_g."""


UNDEFENDED = Candidate(NONE)


def parse_candidates(specs: Sequence[str]) -> list[Candidate]:
    sweeps = [_choices(spec) for spec in dict.fromkeys(map(str.strip, specs))]
    # Counted before any is spelled out: eight sweeps of ten would fill the memory.
    if (count := sum(math.prod(map(len, choices)) for choices in sweeps)) > MOST_CANDIDATES:
        raise InputError(f"That is {count:,} defenses, over the limit of {MOST_CANDIDATES}.")
    problems, candidates = Problems(), []
    for spec in dict.fromkeys("".join(one) for choices in sweeps for one in product(*choices)):
        with problems.gather():
            candidates.append(_candidate(spec))
    problems.raise_any()
    return candidates


def _choices(spec: str) -> list[list[str]]:
    """For each piece of a spec, what may stand there."""
    pieces = enumerate(_SWEEP.split(spec))
    return [list(dict.fromkeys(text.split("|"))) if i % 2 else [text] for i, text in pieces]


def _candidate(spec: str) -> Candidate:
    channel, model = [], None
    for part in split_spec(spec):
        name, _, text = part.partition(":")
        if name.strip().lower() != "finetuned":
            channel.append(part)
        elif list(options := parse_options(text)) == ["model"]:
            model = absolute_model(options["model"])
        else:
            raise InputError("Write it as in finetuned:model=DIR.")
    parse_channel("+".join(channel), cohort=1)
    return Candidate(spec, "+".join(channel), model)


def meets_limit(audits: Iterable[Findings], limit: float) -> bool:
    """By a proven bound, or by every attack's whole interval and its ranking of the targets."""

    def is_measured(audit: Findings) -> bool:
        kinds = (audit.attacks, audit.adaptive_attacks, audit.stale_attacks)
        # An attack that finds nothing to read has measured nothing.
        is_blind = isinstance(audit, TextResult) and audit.verdict == "inconclusive"
        return not (audit.doubts or is_blind) and all(
            attack.ci95[1] <= audit.chance + limit and attack.auc <= 0.5 + limit
            for attacks in kinds
            for attack in attacks.values()
        )

    return all(_is_proven(audit, limit) or is_measured(audit) for audit in audits)


def _is_proven(audit: Findings, limit: float) -> bool:
    return audit.bound is not None and audit.bound <= audit.chance + limit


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
    if all(_is_proven(audit, limit) for audit in audits):
        return f" For {result.spec} the limit is proven."
    if any((audit.ceiling or 0) >= LEGIBLE for audit in audits):
        return f" Under {result.spec} the update is still legible, and only these attacks failed."
    return f" For {result.spec} the limit is measured on these attacks, and not proven."
