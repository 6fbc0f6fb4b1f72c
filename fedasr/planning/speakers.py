"""Picking each speaker's most different utterances, for the questions that need no label."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from fedasr.corpora.utterances import Corpus, Utterance, Utterances
from fedasr.corpora.values import gender_in
from fedasr.errors import InputError
from fedasr.options.base import Speech
from fedasr.planning.labels import apply_filters, read_rows
from fedasr.planning.plan import CheckedUtterance, Plan, Selector, Truth, into_samples
from fedasr.planning.sources import Source
from fedasr.statistics.matching import Pairs
from fedasr.statistics.splits import everyone_a_target
from fedasr.storage.digests import speaker_order

LEAST_PAIRS = 4
NO_GENDER = "gender not given"
NOT_COMPARABLE = "too few speakers of one gender are left to compare"
_OF_TWO_EMOTIONS = "The text is shared, so each pair is of two emotions."

_Content = Callable[[Utterance], str]


def filtered_corpus(speech: Speech, source: Source) -> Corpus:
    corpus = source.corpus(speech.corpus, speech.columns)
    return replace(corpus, utterances=apply_filters(corpus.utterances, speech.where))


def plan_targets(speech: Speech, corpus: Corpus, selector: Selector, updates: int) -> Plan:
    """For attacks that need no shadows. By default each speaker sends so many updates."""
    content = what_sets_apart(corpus.utterances)[0]
    most = speech.max_per_speaker or updates * speech.utterances
    groups = list(by_speaker(speech, corpus, selector, content, least=1))
    samples = into_samples([group[:most] for group in groups], speech.utterances, selector)
    speakers = np.array([sample.speaker for sample in samples])
    if len(set(speakers)) < 2:
        cause = "".join(f" Skipped {s.path}: {s.reason}." for s in islice(selector.skips, 1))
        raise InputError(f"Too few speakers: an audit of the {speech.attribute} needs 2.{cause}")
    return Plan.of(
        samples,
        [""] * len(samples),
        [corpus],
        selector,
        split=everyone_a_target(speakers),
        texts={str(i): [u.text for u in sample.utterances] for i, sample in enumerate(samples)},
        spare={group[0].speaker: group[most] for group in groups if group[most:]},
    )


def plan_pairs(speech: Speech, corpus: Corpus, selector: Selector) -> Plan:
    size = 2 * speech.utterances
    if speech.max_per_speaker and speech.max_per_speaker < size:
        raise InputError(f"Who spoke takes {size} utterances of each speaker.")
    content, notes = what_sets_apart(corpus.utterances)
    groups = [group[:size] for group in by_speaker(speech, corpus, selector, content, least=size)]
    if len(groups) < LEAST_PAIRS:
        raise InputError(
            f"Who spoke takes {LEAST_PAIRS} speakers with {size} different utterances each, "
            f"and the corpus has {len(groups)}."
        )
    samples = into_samples(groups, speech.utterances, selector)
    genders = [gender_in(sample.utterances[0].attributes) for sample in samples]
    contents = [list(map(content, sample.utterances)) for sample in samples]
    pairs = Pairs.of([sample.speaker for sample in samples], genders, contents, speech.seed)
    if not pairs.can_be_compared:
        raise InputError(f"Who spoke cannot be asked: {NOT_COMPARABLE}.")
    # RAVDESS was recorded in one studio.
    shares_room = corpus.synthetic or speech.corpus.startswith("ravdess:")
    plan = Plan.of(samples, genders, [corpus], selector, split=pairs.split, contents=contents)
    return replace(plan, notes=[*plan.notes, *notes], shares_room=shares_room)


def read_speakers(table: Speech) -> Truth:
    """Each speaker's gender from a user's table, and for the text their sentences."""
    rows = list(read_rows(Path(table.corpus), table.columns, table.attribute == "text"))
    genders, texts = {}, defaultdict(list)
    for row in apply_filters(rows, table.where):
        genders[row.speaker] = gender_in(row.attributes) or NO_GENDER
        texts[row.speaker].append(row.text)
    return Truth(labels=genders, texts=texts, left_out={row.speaker for row in rows} - set(genders))


def what_sets_apart(everyone: Utterances) -> tuple[_Content, list[str]]:
    """Two updates of one speaker should not be linked by their words."""
    choices: list[tuple[_Content, list[str]]] = [
        (lambda u: " ".join(u.text.lower().split()), []),
        (lambda u: u.attributes.get("emotion", ""), [_OF_TWO_EMOTIONS]),
    ]
    # Acted corpora have a sentence or two, and emotion is what changes the voice.
    if "emotion" in everyone.columns and not _has_distinct(3, map(choices[0][0], everyone)):
        choices.reverse()
    speakers = everyone.by_speaker()
    for content, notes in choices:
        varied = (who for who, own in speakers.items() if _has_distinct(2, map(content, own)))
        if _has_distinct(LEAST_PAIRS, varied):
            return content, notes
    return lambda u: u.handle, ["The text is shared between a speaker's two utterances."]


def _has_distinct(count: int, values: Iterable[str]) -> bool:
    seen = set()
    for value in values:
        seen.add(value)
        if len(seen) == count:
            return True
    return False


def by_speaker(
    speech: Speech, corpus: Corpus, selector: Selector, content: _Content, least: int
) -> Iterator[list[CheckedUtterance]]:
    """The longest of each content first. `max_per_class` counts the speakers of a gender."""
    candidates, taken = corpus.utterances.by_speaker(), Counter[str]()
    for speaker in speaker_order(candidates, speech.seed):
        gender = gender_in(candidates[speaker].groups[0].attributes)
        if taken[gender] == speech.max_per_class:
            continue
        usable = selector.check_speaker(speaker, candidates[speaker])
        usable.sort(key=lambda u: (-u.recording.seconds, u.recording.digest))
        different: dict[str, CheckedUtterance] = {}
        for utterance in usable:
            different.setdefault(content(utterance), utterance)
        if len(different) < least:
            selector.skip(usable, "its speaker has no other utterance to pair it with")
            continue
        taken[gender] += 1
        yield list(dict.fromkeys([*different.values(), *usable]))
