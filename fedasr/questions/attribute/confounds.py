"""What besides the voice could tell the classes apart."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from scipy.stats import chi2_contingency
from scipy.stats.contingency import crosstab

from fedasr.errors import listing
from fedasr.planning.plan import CheckedUtterance
from fedasr.questions.question import CapturedSpeakers
from fedasr.statistics.verdict import SIGNIFICANCE

_TRAITS: dict[str, Callable[[CheckedUtterance], str]] = {
    "The sample rate": lambda u: f"{u.recording.sample_rate} Hz",
    "The file format": lambda u: u.recording.file_format,
    "Truncation": lambda u: "cut" if u.cut else "whole",
}


def follows(traits: Sequence[str], labels: Sequence[str]) -> bool:
    """Whether the trait differs between the classes by more than luck would make it."""
    return bool(chi2_contingency(crosstab(labels, traits).count, False).pvalue < SIGNIFICANCE)


def starts_follow_the_class(speakers: CapturedSpeakers) -> bool:
    """Whether the classes were sent different weights, in their first rounds or in later ones."""
    first: dict[int, str] = {}
    sent_to = defaultdict(set)
    for speaker, key in (row for rows in speakers.rounds.values() for row in rows):
        first.setdefault(speaker, speakers.starts[key])
        sent_to[speakers.starts[key]].add(speaker)
    # Weights that everyone was sent count once, as many such rounds would hide the others.
    some = {start: who for start, who in sent_to.items() if len(who) < len(first)}
    every = [(start, speaker) for start, who in (some | {"": {*first}}).items() for speaker in who]
    return any(
        follows([start for start, _ in cases], [speakers.labels[speaker] for _, speaker in cases])
        for cases in ([(start, speaker) for speaker, start in first.items()], every)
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
