"""What besides the voice could tell the classes apart."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence

from scipy.stats import chi2_contingency
from scipy.stats.contingency import crosstab

from fedasr.errors import listing
from fedasr.planning.plan import CheckedUtterance
from fedasr.statistics.verdict import SIGNIFICANCE
from server.questions.question import CapturedSpeakers

_ERAS = 4
_TRAITS: dict[str, Callable[[CheckedUtterance], str]] = {
    "The sample rate": lambda u: f"{u.recording.sample_rate} Hz",
    "The file format": lambda u: u.recording.file_format,
    "Truncation": lambda u: "cut" if u.cut else "whole",
}


def follows(traits: Sequence[str], labels: Sequence[str], level: float = SIGNIFICANCE) -> bool:
    """Whether the trait differs between the classes by more than luck would make it."""
    return bool(chi2_contingency(crosstab(labels, traits).count, False).pvalue < level)


def starts_may_follow_the_class(speakers: CapturedSpeakers) -> bool:
    """Whether the weights that were sent could tell the classes apart, without any speech."""
    rounds = speakers.rounds
    if any(len({speakers.starts[key] for _, key in rows}) > 1 for rows in rounds.values()):
        return True
    took_part = {number: {speaker for speaker, _ in rows} for number, rows in rounds.items()}
    first = {speaker: n for n in sorted(rounds, reverse=True) for speaker in took_part[n]}
    # W_g drifts, so it is enough that one class tends to come earlier.
    order = sorted(first.values())
    eras = [(f"{_ERAS * bisect_left(order, n) // len(order)}", s) for s, n in first.items()]
    # Rounds that had everyone count once, as many of them would hide the others.
    some = [(f"{n}", s) for n, who in took_part.items() if len(who) < len(first) for s in who]
    tests = eras, [*some, *(("every", speaker) for speaker in first)]
    return any(
        follows([t for t, _ in cases], [speakers.labels[s] for _, s in cases], SIGNIFICANCE / 2)
        for cases in tests
    )


def confound_warnings(labeled: Sequence[tuple[CheckedUtterance, str]]) -> list[str]:
    warnings, classes = [], defaultdict(set)
    for utterance, label in labeled:
        classes[utterance.speaker].add(label)
    # Where most speakers have several, as with emotions, that is the corpus's design.
    if 0 < 2 * len(mixed := sorted(s for s in classes if len(classes[s]) > 1)) <= len(classes):
        warnings.append(
            f"Some speakers are in more than one class, and count in each: {listing(mixed)}. "
            "Check their labels, and that each id is one person."
        )
    for name, trait in _TRAITS.items() if labeled else ():
        # A speaker counts once, however many utterances share the trait.
        cases = sorted({(u.speaker, label, trait(u)) for u, label in labeled})
        _, theirs, traits = zip(*cases, strict=True)
        if follows(traits, theirs):
            table = crosstab(theirs, traits)
            labels, values = table.elements
            shares = "; ".join(
                f"{label}: " + ", ".join(f"{n} {v}" for v, n in zip(values, row, strict=True) if n)
                for label, row in zip(labels, table.count, strict=True)
            )
            warnings.append(
                f"{name} follows the class ({shares}). An attack may read that, not the voice."
            )
    return warnings
