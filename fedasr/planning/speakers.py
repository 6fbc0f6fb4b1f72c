"""Picking each speaker's most different utterances, for the questions that need no label."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from fedasr.corpora.rows import spoken_words
from fedasr.corpora.table_files import parse_columns, read_table
from fedasr.corpora.utterances import Corpus, Group, Utterance, Utterances
from fedasr.corpora.values import attributes_from, tidy
from fedasr.errors import InputError, UnusableUtterance
from fedasr.options.audit import AuditConfig
from fedasr.planning.labels import apply_filters, speaker_key
from fedasr.planning.plan import CheckedUtterance, Plan, Sample, Selector, into_samples
from fedasr.planning.sources import Source
from fedasr.statistics.splits import Split, everyone_a_target
from fedasr.storage.digests import speaker_order

LEAST_PAIRS = 4
NO_GENDER = "gender not given"

_Content = Callable[[Utterance], str]


def filtered_corpus(config: AuditConfig, source: Source) -> Corpus:
    corpus = source.corpus(config.corpus, config.columns)
    return replace(corpus, utterances=apply_filters(corpus.utterances, config.where))


def plan_targets(
    config: AuditConfig, corpus: Corpus, selector: Selector, updates: int
) -> tuple[Plan, dict[str, CheckedUtterance]]:
    """For attacks that need no shadows. By default each speaker sends so many updates.

    Also returns one more utterance of each speaker who has one to spare.
    """
    content, most = (
        what_sets_apart(corpus.utterances)[0],
        config.max_per_speaker or updates * config.utterances,
    )
    groups = list(by_speaker(config, corpus, selector, content, least=1))
    capped, spare = (
        [group[:most] for group in groups],
        {g[0].speaker: g[most] for g in groups if g[most:]},
    )
    samples = into_samples(capped, config.utterances, selector)
    speakers = np.array([sample.speaker for sample in samples])
    if len(set(speakers)) < 2:
        cause = "".join(f" Skipped {s.path}: {s.reason}." for s in islice(selector.skips, 1))
        raise InputError(f"Too few speakers: an audit of the {config.attribute} needs 2.{cause}")
    return plan_of(samples, everyone_a_target(speakers), corpus, selector, []), spare


def described(labels: Path, config: AuditConfig) -> tuple[list[Utterance], set[str]]:
    """A table's rows that pass the filters, and the speakers who have none left."""
    required = dict.fromkeys(["speaker", config.attribute])
    rows = [
        Utterance(
            labels,
            _spoken(row.cells["text"], labels, row.line) if "text" in required else "",
            speaker_key(row.cells["speaker"]),
            attributes_from(row.cells),
        )
        for row in read_table(labels, list(required), parse_columns(config.columns))
        if all(row.cells[name] for name in required)
    ]
    kept = list(apply_filters(rows, config.where)) if config.where else rows
    return kept, {row.speaker for row in rows} - {row.speaker for row in kept}


def _spoken(text: str, labels: Path, line: int) -> str:
    try:
        return tidy(spoken_words(text))
    except UnusableUtterance as error:
        raise InputError(f"{labels}, line {line}: {error}.") from error


def what_sets_apart(utterances: Sequence[Utterance]) -> tuple[_Content, str | None]:
    """Two updates of one speaker should not be linked by their words."""
    choices: list[tuple[_Content, str | None]] = [
        (lambda u: " ".join(u.text.lower().split()), None),
        (
            lambda u: u.attributes.get("emotion", ""),
            "The text is shared, so each pair is of two emotions.",
        ),
    ]
    everyone = Utterances.of(utterances)
    acts = any("emotion" in group.attributes for group in everyone.groups)
    # Acted corpora have a sentence or two, and emotion is what changes the voice.
    if acts and not _has_distinct(3, map(choices[0][0], everyone)):
        choices.reverse()
    speakers = everyone.by_speaker()
    for content, note in choices:
        varied = (
            s for s, own in speakers.items() if _has_distinct(2, map(content, everyone.only(own)))
        )
        if _has_distinct(LEAST_PAIRS, varied):
            return content, note
    return lambda u: u.handle, "The text is shared between a speaker's two utterances."


def _has_distinct(count: int, values: Iterable[str]) -> bool:
    """Looks no further than it must."""
    seen = set()
    for value in values:
        seen.add(value)
        if len(seen) == count:
            return True
    return False


def by_speaker(
    config: AuditConfig, corpus: Corpus, selector: Selector, content: _Content, least: int
) -> Iterator[list[CheckedUtterance]]:
    """The longest of each content first. `max_per_class` counts the speakers of a gender."""
    everyone, taken = Utterances.of(corpus.utterances), Counter[str]()
    candidates = everyone.by_speaker()
    for speaker in speaker_order(candidates, config.seed):
        if taken[gender := gender_of(candidates[speaker][0])] == config.max_per_class:
            continue
        usable = selector.check_speaker(speaker, everyone.only(candidates[speaker]))
        usable.sort(key=lambda u: (-u.recording.seconds, u.recording.digest))
        different: dict[str, CheckedUtterance] = {}
        for utterance in usable:
            different.setdefault(content(utterance), utterance)
        if len(different) < least:
            selector.skip(usable, "its speaker has no other utterance to pair it with")
            continue
        taken[gender] += 1
        yield list(dict.fromkeys([*different.values(), *usable]))


def plan_of(
    samples: list[Sample], split: Split, corpus: Corpus, selector: Selector, notes: list[str]
) -> Plan:
    skipped = [*corpus.skipped, *selector.skips]
    return Plan(samples, split, skipped, corpus.notes + notes, corpus.synthetic)


def gender_of(described: Utterance | Group) -> str:
    return described.attributes.get("gender", "")
