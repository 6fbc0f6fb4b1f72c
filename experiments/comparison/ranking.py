"""Which defenses are worth their price."""

from collections.abc import Iterable, Mapping, Sequence

from fedasr.comparison import DefenseResult
from fedasr.evaluation.wer import WordErrors
from fedasr.result import Result


def meets_limit(audits: Iterable[Result], limit: float) -> bool:
    """Every attack's whole interval must, and so must its ranking of the targets."""
    return all(
        not audit.doubts
        and all(
            attack.ci95[1] <= audit.chance + limit and attack.auc <= 0.5 + limit
            for attack in [*audit.attacks.values(), *audit.stale_attacks.values()]
        )
        for audit in audits
    )


def cheapest(errors: Mapping[str, WordErrors]) -> list[str]:
    """The lowest WER first, then those whose paired interval against it reaches zero."""
    ranked = sorted(errors, key=lambda spec: errors[spec].rate)
    return [spec for spec in ranked if errors[spec].interval(minus=errors[ranked[0]])[0] <= 0]


def conclusion(
    winners: Sequence[str], results: Sequence[DefenseResult], untrained: float, limit: float
) -> str:
    goal = f"every attack's whole interval within {limit:.2f} of chance"
    if not winners:
        return f"No defense keeps {goal}."
    by_spec = {result.spec: result for result in results}
    first, undefended = by_spec[winners[0]], results[0]
    price = (
        f"{first.wer:.1%}, against {undefended.wer:.1%} undefended and {untrained:.1%} "
        "without any training"
    )
    worse = " That is no better than not training at all." * (first.wer >= untrained)
    if len(winners) == 1:
        return f"The cheapest that keeps {goal} is {first.spec}. Its WER is {price}.{worse}"
    return (
        f"These keep {goal}, and the data cannot tell their WER apart: {'; '.join(winners)}. "
        f"The lowest is {price}.{worse}"
    )
