"""What besides the voice could tell the classes apart, and what went missing from which."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from scipy.stats import chi2_contingency
from scipy.stats.contingency import crosstab

from fedasr.planning.plan import CheckedUtterance
from fedasr.statistics.verdict import SIGNIFICANCE

_TRAITS: dict[str, Callable[[CheckedUtterance], str]] = {
    "The sample rate": lambda u: f"{u.recording.sample_rate} Hz",
    "The file format": lambda u: u.recording.file_format,
    "Truncation": lambda u: "cut" if u.cut else "whole",
}


def confound_warnings(labeled: Sequence[tuple[CheckedUtterance, str]]) -> list[str]:
    warnings = []
    for name, trait in _TRAITS.items():
        # A speaker counts once, however many utterances share the trait.
        cases = sorted({(u.speaker, label, trait(u)) for u, label in labeled})
        table = crosstab([case[1] for case in cases], [case[2] for case in cases])
        if chi2_contingency(table.count, correction=False).pvalue < SIGNIFICANCE:
            labels, values = table.elements
            shares = "; ".join(
                f"{label}: " + ", ".join(f"{n} {v}" for v, n in zip(values, row, strict=True) if n)
                for label, row in zip(labels, table.count, strict=True)
            )
            warnings.append(
                f"{name} follows the class ({shares}). An attack may read that, not the voice."
            )
    return warnings


def count_by_class(incidents: Iterable[tuple[str, str | None]]) -> dict[str, dict[str, int]]:
    """From pairs of what happened and to which class."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for kind, label in incidents:
        counts[kind][label or "no class"] += 1
    return {kind: dict(sorted(by_class.items())) for kind, by_class in counts.items()}
