"""An audit counts speakers, so ids that visibly do not name people are refused."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from fedasr.corpora.reading import ARE_PEOPLE
from fedasr.corpora.utterances import Corpus, Utterance
from fedasr.corpora.values import kind_of
from fedasr.errors import InputError

_UTTERANCE_ID = re.compile(r"id|key|(utt|utterance|segment|clip|cut|recording)_?(id|name)?")
_NUMBERED_UTTERANCE = re.compile(r"(utt|utterance|seg|segment|clip)[\W_]*\d")
# What follows the person in p7-01 or S02W0123, and in 19-198-0001 or p7_01_mic1.
_LAST_NUMBER = re.compile(r"([\W_][a-z]*|(?<=\d)[a-z]+)\d+$")
_LATER_FIELDS = re.compile(r"[\W_].*\d.*")
_LEAST_PEOPLE = 4


def check_ids(corpus: Corpus) -> None:
    if corpus.ids_are_people:
        return
    speakers = corpus.utterances.by_speaker()
    cause = rounding_in(speakers)
    if "SPEAKER_00" in speakers:
        cause = "SPEAKER_00 is a diarizer's label, which is another person in each recording"
    lone = [own for own in speakers.values() if len(own) == 1]
    if corpus.utterances_as_speakers > 1:
        cause = f"{corpus.utterances_as_speakers} utterances have their own id as their speaker"
    elif not cause and 2 * len(lone) > len(corpus.utterances):
        cause = _of_utterances([own[0] for own in lone])
    if cause:
        raise InputError(
            f"The corpus's speaker ids do not name people: {cause}. Give each person one id. "
            f"If each id is one person, add {ARE_PEOPLE} to the corpus's name."
        )


def rounding_in(ids: Collection[str]) -> str | None:
    """A spreadsheet keeps 15 digits of a number, and may save only the 6 that it shows."""
    rounded = [id_ for id_ in ids if re.fullmatch(r"\d([.,]\d+)?[eE]\+\d+", id_)]
    long = [id_ for id_ in ids if re.fullmatch(r"[1-9]\d{15,}", id_)]
    if len(long) > 2 and not any(id_[15:].strip("0") for id_ in long):
        rounded += long
    return f"a spreadsheet has rounded {rounded[0]}, so keep ids as text" if rounded else None


def _of_utterances(lone: Sequence[Utterance]) -> str | None:
    """Each of these is the only utterance of its speaker id."""
    by_start, by_field, by_file, by_folder = (defaultdict(list) for _ in range(4))
    for utterance in lone:
        id_, path = utterance.speaker.lower(), utterance.path
        own = [v for name, v in utterance.attributes.items() if _UTTERANCE_ID.fullmatch(name)]
        if id_ in own or id_.endswith(path.name.lower()) or _NUMBERED_UTTERANCE.match(id_):
            return f"{utterance.speaker} is the name of an utterance"
        by_start[_LAST_NUMBER.sub("", id_)].append(utterance.attributes)
        by_field[_LATER_FIELDS.sub("", id_)].append(utterance.attributes)
        by_file[path.name].append(utterance.attributes)
        by_folder[path.parent.name].append(utterance.attributes)
    for groups in (by_start, by_field, by_file, by_folder):
        if _LEAST_PEOPLE <= len(groups) <= len(lone) / 2 and _look_like_people(groups):
            name = max(groups, key=lambda name: len(groups[name]))
            return f"each has one utterance, and {len(groups[name])} of them share {name!r}"
    return None


def _look_like_people(groups: Mapping[str, Sequence[Mapping[str, str]]]) -> bool:
    """A person keeps their gender, or where that is not given, some label that others lack."""
    for name, (first, *_) in groups.items():
        # Ids such as korean_012, and folders, may also name a class of people.
        if {name.lower(), *re.split(r"[\W_]", name.lower())} & {*first.values()}:
            return False
    rows = [row for group in groups.values() for row in group]
    columns = {column for row in rows for column in row if "duration" not in column}
    varied = [column for column in columns if len({row.get(column) for row in rows}) > 1]
    traits = [column for column in varied if kind_of(column) == "gender"] or varied
    kept = (all(row.get(t) == g[0].get(t) for g in groups.values() for row in g) for t in traits)
    return not traits or any(kept)
