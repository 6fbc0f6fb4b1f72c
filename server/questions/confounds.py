"""What besides the voice could tell the classes apart."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np
from scipy.stats import chi2_contingency
from scipy.stats.contingency import crosstab
from sklearn.feature_extraction.text import HashingVectorizer

from fedasr.errors import listing
from fedasr.planning.plan import CheckedUtterance, Plan
from fedasr.reasons import Reason, because
from fedasr.statistics.verdict import SIGNIFICANCE
from server.questions.selection import Selection

_BANDS = 4
_TRAITS: dict[str, Callable[[CheckedUtterance], str]] = {
    "The sample rate": lambda u: f"{u.recording.sample_rate} Hz",
    "The file format": lambda u: u.recording.file_format,
    "Truncation": lambda u: "cut" if u.cut else "whole",
}


def baseline_features(plan: Plan | None) -> dict[str, np.ndarray]:
    """What could explain a leak without the voice, and the audio itself as a reference."""
    if not (plan and (samples := plan.samples)):
        return {}
    seconds = [sum(u.recording.seconds for u in sample.utterances) for sample in samples]
    texts = [" ".join(u.text for u in sample.utterances) for sample in samples]
    letters = HashingVectorizer(analyzer="char_wb", ngram_range=(2, 4), n_features=2**12)
    return {
        "duration": np.log(seconds)[:, None],
        "transcript": letters.transform(texts).astype(np.float32).toarray(),
        "loss": np.log(np.maximum(plan.losses, 1e-6))[:, None],
        "audio": np.stack([np.mean([u.spectrum for u in s.utterances], axis=0) for s in samples]),
    }


def treatment_of(seen: Selection, firsts: dict[int, str]) -> list[str] | None:
    """How the server treated each sender's first update, if that could tell the classes apart.

    An update gives away the weights and settings that it started from, and the members of a sum
    share their features. Neither is a leak of the voice.
    """
    labels, entries, by_class, starts = seen.labels, seen.entries, _sent_by_class(seen), []
    for entry in (entries[key] for key in firsts.values()):
        # Only in a simulation is a setting that a whole round shares known to affect training.
        own = {n: v for n, v in sorted(entry.settings.items()) if by_class.get(n, seen.plan)}
        starts.append(f"{entry.sent or entry.round} {own}")
    # A plan draws its sums at random.
    sums = [key if entries[key].is_sum and not seen.plan else "" for key in firsts.values()]
    if _follows(sums, [labels[sender] for sender in firsts], SIGNIFICANCE / 2):
        return [f"{start} {own}" for start, own in zip(starts, sums, strict=True)]
    if any(by_class.values()) or ("" in by_class and not seen.plan):
        return starts
    if seen.plan:
        # A simulated server knows no label, and cannot treat a class otherwise on purpose.
        theirs = [labels[sender] for sender in firsts]
        return starts if _follows(starts, theirs, SIGNIFICANCE / 2) else None
    # W_g drifts, so it is enough that one class tends to come earlier.
    eras = [(entries[key].round, sender) for sender, key in firsts.items()]
    # Rounds that had everyone count once, as many of them would hide the others.
    attendance = [("every", sender) for sender in firsts]
    for number, rows in seen.rounds.items():
        if len(senders := dict(rows)) < len(firsts):
            attendance += [(str(number), sender) for sender in senders]
    return starts if _tells(seen, eras) or _tells(seen, attendance) else None


def _sent_by_class(seen: Selection) -> dict[str, bool]:
    """For each setting that differs within a round, and "" for the weights: is it by class?"""
    by = defaultdict[str, set[tuple[float | str, int]]](set)
    for rows in seen.rounds.values():
        sent = [(seen.entries[key].settings | {"": seen.entries[key].sent}, s) for s, key in rows]
        for name in set[str]().union(*(own for own, _ in sent)):
            if len(dict(values := {(own.get(name, ""), sender) for own, sender in sent})) > 1:
                by[name] |= values
    return {n: _tells(seen, c) or _tells(seen, [(f"{v}", s) for v, s in c]) for n, c in by.items()}


def _tells(seen: Selection, cases: Collection[tuple[float | str, int]]) -> bool:
    """Numbers are banded, one for each sender, as they can follow the class with no two equal."""
    numbers = dict(sorted((sender, v) for v, sender in cases if not isinstance(v, str)))
    bands = _BANDS * np.searchsorted(sorted(own := list(numbers.values())), own) // len(own)
    traits, senders = (bands.tolist(), numbers) if numbers else zip(*cases, strict=True)
    return _follows(traits, [seen.labels[sender] for sender in senders], SIGNIFICANCE / 2)


def recording_caveats(plan: Plan) -> Iterator[Reason]:
    labels = {i: label for i in range(len(plan.samples)) if (label := plan.label_of(i))}
    labeled = [(u, label) for i, label in labels.items() for u in plan.samples[i].utterances]
    classes = defaultdict(set)
    for utterance, label in labeled:
        classes[utterance.speaker].add(label)
    mixed = sorted(speaker for speaker, own in classes.items() if len(own) > 1)
    # Where most speakers have several, as with emotions, that is the corpus's design.
    if 0 < 2 * len(mixed) <= len(classes):
        yield because("mixed-speakers", speakers=listing(mixed))
    for name, trait in _TRAITS.items() if labeled else ():
        # A speaker counts once, however many utterances share the trait.
        cases = sorted({(u.speaker, label, trait(u)) for u, label in labeled})
        _, theirs, traits = zip(*cases, strict=True)
        if _follows(traits, theirs, SIGNIFICANCE):
            table = crosstab(theirs, traits)
            names, values = table.elements
            counts = "; ".join(
                f"{label}: " + ", ".join(f"{n} {v}" for v, n in zip(values, row, strict=True) if n)
                for label, row in zip(names, table.count, strict=True)
            )
            yield because("follows-class", trait=name, counts=counts)


def _follows(traits: Sequence[str], labels: Sequence[str], level: float) -> bool:
    return bool(chi2_contingency(crosstab(labels, traits).count, False).pvalue < level)
