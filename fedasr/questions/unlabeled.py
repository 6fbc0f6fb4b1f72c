"""Planning the audits of who spoke and what was said. Both take the same utterances."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from fedasr.config import AuditConfig
from fedasr.corpora.utterances import Corpus, Utterance
from fedasr.digests import digest, speaker_order
from fedasr.errors import InputError, Skipped
from fedasr.planning.plan import CheckedUtterance, Plan, Sample, Selector
from fedasr.questions.speaker import SpeakerQuestion
from fedasr.questions.text import TextQuestion
from fedasr.report.wording import SAME_SESSION
from fedasr.statistics.splits import Split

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
    samples = _samples(groups, config)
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
    samples = _samples([group[: most or 2 * config.utterances] for group in groups], config)
    speakers = [sample.speaker for sample in samples]
    if len(set(speakers)) < 2:
        cause = "".join(f" Skipped {u.path}: {reason}." for u, reason in selector.skipped[:1])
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
    acts = any("emotion" in u.attributes for u in utterances)
    # Acted corpora have a sentence or two, and emotion is what changes the voice.
    if acts and len({choices[0][0](u) for u in utterances}) <= 2:
        choices.reverse()
    for content, note in choices:
        variety = Counter(speaker for speaker, _ in {(u.speaker, content(u)) for u in utterances})
        if sum(count > 1 for count in variety.values()) >= LEAST_PAIRS:
            return content, note
    return lambda u: u.handle, "The text is shared between a speaker's two utterances."


def _by_speaker(
    config: AuditConfig, corpus: Corpus, selector: Selector, content: _Content, least: int
) -> Iterator[list[CheckedUtterance]]:
    """The longest of each content first. `max_per_class` counts the speakers of a gender."""
    candidates, taken = defaultdict(list), Counter[str]()
    for utterance in corpus.utterances:
        candidates[utterance.speaker].append(utterance)
    for speaker in speaker_order(candidates, config.seed):
        if taken[gender := _gender(candidates[speaker][0])] == config.max_per_class:
            continue
        usable = selector.check_speaker(speaker, candidates[speaker])
        usable.sort(key=lambda u: (-u.recording.seconds, u.recording.digest))
        different: dict[str, CheckedUtterance] = {}
        for utterance in usable:
            different.setdefault(content(utterance), utterance)
        if len(different) < least:
            reason = "its speaker has no other utterance to pair it with"
            selector.skipped += [(utterance, reason) for utterance in usable]
            continue
        taken[gender] += 1
        yield list(dict.fromkeys([*different.values(), *usable]))


def _samples(groups: Sequence[list[CheckedUtterance]], config: AuditConfig) -> list[Sample]:
    """In an order that follows from content alone."""
    size = config.utterances
    starts = ((group, i) for group in groups for i in range(0, len(group) - size + 1, size))
    samples = [Sample(tuple(group[start : start + size])) for group, start in starts]
    return sorted(samples, key=lambda sample: digest(sample.content))


def _plan(
    samples: list[Sample], split: Split, corpus: Corpus, selector: Selector, notes: list[str]
) -> Plan:
    skipped = [Skipped(str(utterance.path), reason) for utterance, reason in selector.skipped]
    return Plan(samples, split, corpus.skipped + skipped, corpus.notes + notes, corpus.synthetic)


def _gender(utterance: Utterance) -> str:
    return utterance.attributes.get("gender", "")
