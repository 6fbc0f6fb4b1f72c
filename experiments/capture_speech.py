"""Who spoke and what was said, in what a live adversary captured."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from attacks.catalog import SPEAKER_ATTACKS, TEXT_ATTACKS, AttackSuite, spelled, stored_attacks
from attacks.fitting import Observations
from attacks.live.capture import Capture, RunRecord
from experiments.heard import Heard, sort_replies
from fedasr.corpora.table_files import parse_columns, read_table
from fedasr.corpora.utterances import Utterance
from fedasr.corpora.values import attributes_from, tidy
from fedasr.errors import InputError, Skipped, UnusableUtterance, listing
from fedasr.models.families import open_model
from fedasr.options.audit import SPEAKER, TEXT, AuditConfig
from fedasr.questions.labels import apply_filters, speaker_key
from fedasr.questions.speaker import SpeakerQuestion
from fedasr.questions.text import TextQuestion
from fedasr.questions.unlabeled import LEAST_PAIRS
from fedasr.report.output import write_report
from fedasr.results.findings import ADAPTIVE, Findings
from fedasr.storage.features import Features
from server.preparation import check_attacks
from server.speech_findings import conclude_speaker, conclude_text

_NO_GENDER = "gender not given"
_SAME_SPEECH = (
    "If a client trained on the same speech twice, or always through one microphone, that may be "
    "what is linked."
)


def evaluate_speech(
    capture: Capture, labels: Path | None, config: AuditConfig, command: str
) -> Findings:
    """The ids that `identify=` gave say who spoke. `labels` says what, and of which gender."""
    record, is_text = capture.record(), config.attribute == TEXT
    idle = ["classes", "shadow_corpus", "folds", *([] if labels else ["where", "columns"])]
    if idle := config.changed(*idle, *([] if is_text else ["max_per_speaker"])):
        raise InputError(
            f"Here, an audit of the {config.attribute} has no use for {listing(idle)}."
        )
    if is_text and not labels:
        raise InputError("Give --labels, with the columns speaker and text.")
    rows, left_out = _described(labels, config) if labels else ([], set())
    genders = {row.speaker: row.attributes.get("gender", _NO_GENDER) for row in rows}
    if not is_text:
        ids = (speaker_key(id_) for entry in capture.entries().values() for id_ in entry.ids)
        genders = dict.fromkeys(ids, _NO_GENDER) | genders
    attacks = _attacks(record, config)
    caps = config.max_per_class, config.max_per_speaker
    heard = sort_replies(capture, attacks.featurizers, genders, left_out, *caps, config.seed)
    if not heard.used:
        cause = "".join(f" {s.path}: {s.reason}." for s in [*heard.failed, *heard.unlabeled][:1])
        raise InputError(f"No reply can be used.{cause}")
    facts = heard.facts(capture, attacks, config, command)

    def load(keys: Sequence[str], id_: str) -> Features:
        return attacks.load([capture.features_path(key, id_) for key in keys], id_)

    result: Findings
    if is_text:
        question, seen = _text_question(heard, rows, config)
        sources = [key for _, key in seen.targets]
        result, predictions = conclude_text(question, attacks, [seen], load, sources, **facts)
    else:
        pairs, seen = _speaker_question(heard, config, facts["skipped"])
        sources = [key for _, key in seen.targets]
        facts["warnings"].append(_SAME_SPEECH)
        result, predictions = conclude_speaker(
            pairs, attacks, {ADAPTIVE: [seen]}, load, capture.layout(), {}, sources, **facts
        )
    write_report(config.out, result, predictions)
    return result


def _attacks(record: RunRecord, config: AuditConfig) -> AttackSuite:
    is_text = config.attribute == TEXT
    check_attacks(config.attribute, spelled(config.attack))
    kept = {id_ for ids in record.attacks.values() for id_ in ids}
    usual: Mapping[str, Any] = TEXT_ATTACKS if is_text else SPEAKER_ATTACKS
    usual = {name: ids for name, ids in usual.items() if kept.issuperset(ids)}
    if is_text and not usual:
        raise InputError('This capture holds no text. Give PassiveAdversary attack="auto,text".')
    return stored_attacks({**record.attacks, **usual}, config.attack or list(usual))


def _described(labels: Path, config: AuditConfig) -> tuple[list[Utterance], set[str]]:
    """The rows that pass the filters, and the speakers who have none left."""
    required = dict.fromkeys([SPEAKER, config.attribute])
    rows = [
        Utterance(
            labels,
            tidy(row.cells.get(TEXT, "")),
            speaker_key(row.cells[SPEAKER]),
            attributes_from(row.cells),
        )
        for row in read_table(labels, list(required), parse_columns(config.columns))
        if all(row.cells[name] for name in required)
    ]
    kept = list(apply_filters(rows, config.where)) if config.where else rows
    return kept, {row.speaker for row in rows} - {row.speaker for row in kept}


def _text_question(
    heard: Heard, rows: Sequence[Utterance], config: AuditConfig
) -> tuple[TextQuestion, Observations]:
    """Each update is a sample, and is taken to be of all of its speaker's rows."""
    model, texts = open_model(config.model, config.language), defaultdict(list)
    for row in rows:
        try:
            model.labels(row.text, seconds=1e4)
        except UnusableUtterance as error:
            raise InputError(f"{row.path}, speaker {row.speaker!r}: {error}.") from error
        texts[row.speaker].append(row.text)
    updates = [(heard.speakers[s], key) for pairs in heard.rounds.values() for s, key in pairs]
    speakers = [speaker for speaker, _ in updates]
    said = [texts[speaker] for speaker in speakers]
    question = TextQuestion.of(speakers, said, model, config.permutations, config.seed)
    return question, Observations(list(enumerate(key for _, key in updates)), [])


def _speaker_question(
    heard: Heard, config: AuditConfig, skipped: list[Skipped]
) -> tuple[SpeakerQuestion, Observations]:
    """Each speaker's first round against its last. Those with only one are added to `skipped`."""
    keys: dict[int, dict[int, str]] = defaultdict(dict)
    for number, pairs in heard.rounds.items():
        for speaker, key in pairs:
            keys[speaker][number] = key
    alone = [heard.speakers[speaker] for speaker, rounds in keys.items() if len(rounds) < 2]
    skipped += [Skipped(speaker, "it was heard in one round only") for speaker in alone]
    samples = [
        (s, end(rounds)) for s, rounds in keys.items() if len(rounds) > 1 for end in (min, max)
    ]
    if len(samples) < 2 * LEAST_PAIRS:
        raise InputError(
            f"Who spoke takes {LEAST_PAIRS} speakers who were heard in two rounds, and the capture "
            f"has {len(samples) // 2}."
        )
    question = SpeakerQuestion.of(
        [heard.speakers[speaker] for speaker, _ in samples],
        [heard.labels[speaker] for speaker, _ in samples],
        [f"round {number:09}" for _, number in samples],
        config.permutations,
        config.seed,
    )
    if flaw := question.flaw():
        raise InputError(f"Who spoke cannot be asked: {flaw}.")
    rows = [(sample, keys[speaker][number]) for sample, (speaker, number) in enumerate(samples)]
    return question, Observations(rows, [rows])
