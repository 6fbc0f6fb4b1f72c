"""Planning the audits of who spoke and what was said. Both take the same utterances."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from fedasr.corpora.utterances import Corpus, Group, Utterance, Utterances
from fedasr.errors import InputError
from fedasr.options.audit import AuditConfig
from fedasr.planning.plan import CheckedUtterance, Plan, Sample, Selector, into_samples
from fedasr.questions.speaker import SpeakerQuestion
from fedasr.questions.text import TextQuestion
from fedasr.report.wording import SAME_SESSION
from fedasr.statistics.splits import Split
from fedasr.storage.digests import speaker_order

LEAST_PAIRS = 4

_Content = Callable[[Utterance], str]


def plan_speaker(
    config: AuditConfig, corpus: Corpus, selector: Selector
) -> tuple[Plan, SpeakerQuestion]:
    if config.max_per_speaker and config.max_per_speaker < 2 * config.utterances:
        raise InputError(f"Who spoke takes {2 * config.utterances} utterances of each speaker.")
    content, note = _what_sets_apart(corpus.utterances)
    size = 2 * config.utterances
    groups = [group[:size] for group in _by_speaker(config, corpus, selector, content, least=size)]
    if len(groups) < LEAST_PAIRS:
        raise InputError(
            f"Who spoke takes {LEAST_PAIRS} speakers with {size} different utterances each, "
            f"and the corpus has {len(groups)}."
        )
    samples = into_samples(groups, config.utterances, selector)
    question = SpeakerQuestion.of(
        [sample.speaker for sample in samples],
        [_gender(sample.utterances[0]) for sample in samples],
        [" ".join(map(content, sample.utterances)) for sample in samples],
        config.permutations,
        config.seed,
    )
    if flaw := question.flaw():
        raise InputError(f"Who spoke cannot be asked: {flaw}.")
    # RAVDESS was recorded in one studio.
    shares_room = corpus.synthetic or config.corpus.startswith("ravdess:")
    notes = [*filter(None, [note]), *([] if shares_room else [SAME_SESSION])]
    return _plan(samples, question.split, corpus, selector, notes), question


def plan_text(config: AuditConfig, corpus: Corpus, selector: Selector) -> tuple[Plan, TextQuestion]:
    content, most = _what_sets_apart(corpus.utterances)[0], config.max_per_speaker
    groups = _by_speaker(config, corpus, selector, content, least=1)
    capped = [group[: most or 2 * config.utterances] for group in groups]
    samples = into_samples(capped, config.utterances, selector)
    speakers = [sample.speaker for sample in samples]
    if len(set(speakers)) < 2:
        cause = "".join(f" Skipped {s.path}: {s.reason}." for s in islice(selector.skips, 1))
        raise InputError(f"Too few speakers: an audit of the text needs 2.{cause}")
    texts = [[utterance.text for utterance in sample.utterances] for sample in samples]
    question = TextQuestion.of(speakers, texts, selector.model, config.permutations, config.seed)
    return _plan(samples, question.split, corpus, selector, []), question


def _what_sets_apart(utterances: Sequence[Utterance]) -> tuple[_Content, str | None]:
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


def _by_speaker(
    config: AuditConfig, corpus: Corpus, selector: Selector, content: _Content, least: int
) -> Iterator[list[CheckedUtterance]]:
    """The longest of each content first. `max_per_class` counts the speakers of a gender."""
    everyone, taken = Utterances.of(corpus.utterances), Counter[str]()
    candidates = everyone.by_speaker()
    for speaker in speaker_order(candidates, config.seed):
        if taken[gender := _gender(candidates[speaker][0])] == config.max_per_class:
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


def _plan(
    samples: list[Sample], split: Split, corpus: Corpus, selector: Selector, notes: list[str]
) -> Plan:
    skipped = [*corpus.skipped, *selector.skips]
    return Plan(samples, split, skipped, corpus.notes + notes, corpus.synthetic)


def _gender(described: Utterance | Group) -> str:
    return described.attributes.get("gender", "")
