"""Attribute values, speakers and transcripts, freed of the ways in which people type them."""

import html
import re
import unicodedata
from collections.abc import Mapping
from decimal import Decimal
from functools import lru_cache

from fedasr.errors import UnusableUtterance

_SPREADSHEET_ERRORS = {"#n/a", "#div/0!", "#name?", "#null!", "#num!", "#ref!", "#value!"}
_MISSING = frozenset({"", "-", "?", "n/a", "na", "<na>", "nan", "null", *_SPREADSHEET_ERRORS})
_WITHHELD = re.compile(
    r"(i )?((do not|don't) (wish|want) to|(prefers?|(would )?rather) not( to)?|declined? to)"
    r" (say|answer|state|disclose)|not (given|specified|stated|provided|disclosed|reported)"
    r"|undisclosed|unspecified"
)
# Elsewhere, as in known against unknown, the word may be a class.
_NEVER_UNKNOWN = ("gender", "age", "accent", "native_language")
_FEMALE = "f w woman women famale feminine female_feminine weiblich"
_SYNONYMS = {
    "gender": {
        **dict.fromkeys(_FEMALE.split(), "female"),
        **dict.fromkeys(["m", "man", "men", "masculine", "male_masculine", "männlich"], "male"),
    },
    "dysarthria": {
        **dict.fromkeys(["true", "yes", "1"], "dysarthric"),
        **dict.fromkeys(["false", "no", "0"], "control"),
    },
    "accent": dict.fromkeys(["nonnative", "non native", "non_native"], "non-native"),
}
_CHANNELS = {"a": 0, "b": 1, "left": 0, "right": 1, "l": 0, "r": 1}
_SHORT = {"true": "yes", "y": "yes", "false": "no", "n": "no", "f": "female", "m": "male"}
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufeff]")
_NUMBER = r"\d+(?:[.,]\d+)?"
_BAND = re.compile(rf"({_NUMBER}) ?(?:[-\N{{EN DASH}}] ?({_NUMBER})|\+)")
_LONGEST_TEXT = 20_000
"""In characters. Nobody says a third of that in the longest recording."""
_NOBODY = re.compile(
    r"\W*(speaker[ _-]?)?(unk|unknown|unidentified|undefined|none|missing|anon|anonymous|tbd|other"
    r"|multiple|various|mixed|inter_segment_gap)([ _-]?speakers?)?\W*|-1(\.0)?|\W+"
)
# What Kaldi, ESPnet and lhotse add to an id when they change its speed or its room.
_CHANGE = r"(?:(?:sp|tp|vp)\d\.\d+|re?vb?\d+|reverb\d*)"
_AUGMENTED = re.compile(rf"^(?:{_CHANGE}[-_])+|(?:[-_]{_CHANGE})+$")
_EVENTS = (
    "noise|music|laugh\\w*|cough\\w*|breath\\w*|applause|silence|pause|inaudible|unintelligible"
)
_NOT_SPOKEN = re.compile(
    r"\[[^\[\]]{1,80}\]|<[^\s<>][^<>]{0,80}>|\{[^{}]{1,80}\}|\+\+\w+\+\+"
    rf"|\((?:{_EVENTS}|%\w+|\s*)\)(?!\))|\(\(|\)\)|(?<=\w)\(\d\)(?!\S)"
    r"|(?<!\S)(?:%hesitation|!sil|ignore_time_segment_in_scoring)\b",
    re.IGNORECASE,
)


def tidy(text: str) -> str:
    """Single spaces, composed accents, and nothing that a terminal would act on."""
    visible = _INVISIBLE.sub("", " ".join(text.split()))
    return " ".join(unicodedata.normalize("NFC", visible).split())


def column_name(text: str) -> str:
    return re.sub(r"[ -]", "_", tidy(text).lower())


@lru_cache(maxsize=2**14)
def canonical(attribute: str, value: str) -> str:
    value = tidy(unicodedata.normalize("NFKC", tidy(value))).lower()
    if re.fullmatch(r"\d\.\d+e[-+]\d\d?", value):
        value = f"{Decimal(value):f}"
    # As in 21.0, and in "Male."
    value = re.sub(r"^(\d+)\.0+$|(?<=[a-z])\.+$", r"\1", value)
    return _SYNONYMS.get(kind_of(attribute), {}).get(value, value)


def kind_of(column: str) -> str:
    """Returns the usual name of a column such as sex, speaker_gender or accents."""
    kind = re.sub(r"^(speaker|spk|client|user)_?|(?<=accent)s$", "", column)
    return "gender" if kind == "sex" else kind


def gender_in(attributes: Mapping[str, str]) -> str:
    return next((value for name, value in attributes.items() if kind_of(name) == "gender"), "")


def attributes_from(cells: Mapping[str, str]) -> dict[str, str]:
    values = {name: canonical(name, cell) for name, cell in cells.items()}
    return {name: value for name, value in values.items() if not _is_missing(name, value)}


@lru_cache(maxsize=2**14)
def _is_missing(attribute: str, value: str) -> bool:
    """Declining to answer makes no class."""
    if value in _MISSING or _WITHHELD.fullmatch(re.sub("[_-]", " ", value)):
        return True
    return value == "unknown" and kind_of(attribute) in _NEVER_UNKNOWN


def channel_number(cell: str) -> int | None:
    name = canonical("channel", cell)
    return int(name) if re.fullmatch(r"\d\d?", name) else _CHANNELS.get(name)


def as_number(value: str) -> float | None:
    return float(value.replace(",", ".")) if re.fullmatch(_NUMBER, value) else None


@lru_cache(maxsize=2**14)
def meaning(value: str) -> str:
    """Two spellings of one class, such as South-African and south_african, have one meaning."""
    words = re.sub(r"(?<=\w)[ _\N{EN DASH}-]+(?=\w)", "-", value)
    return _SHORT.get(words, words)


def matches(value: str, wanted: str) -> bool:
    """Whether a value is `wanted`, or lies in it where that is a band such as 18-24 or 65+."""
    if meaning(value) == meaning(wanted):
        return True
    band, number = _BAND.fullmatch(wanted), as_number(value)
    if band is None or number is None:
        return False
    low, high = (float(end.replace(",", ".")) for end in (band[1], band[2] or "inf"))
    # Someone of 24.5 is still 24.
    return low <= number <= high or (high.is_integer() and low <= int(number) <= high)


def checked_row(text: str, speaker: str) -> tuple[str, str]:
    """Returns the words that were spoken and who spoke them, or raises `UnusableUtterance`."""
    if not (person := _person(speaker)):
        raise UnusableUtterance(f"its speaker {tidy(speaker)!r} is a placeholder, and no person")
    return spoken_words(text), person


def spoken_words(text: str) -> str:
    if len(text) > _LONGEST_TEXT:
        raise UnusableUtterance(f"its transcript has over {_LONGEST_TEXT:,} characters")
    if "&" in text:
        text = re.sub(r"&#?\w+;", lambda entity: html.unescape(entity[0]), text)
    words, tags = _NOT_SPOKEN.subn(" ", text)
    if tags and not re.search(r"\w", words):
        raise UnusableUtterance("its transcript has only tags, and no spoken word")
    return re.sub(r" (?=[,.?!])", "", tidy(words)) if tags else text


@lru_cache(maxsize=256)
def _person(speaker: str) -> str:
    """Empty for a placeholder, under which many people would count as one."""
    is_given = attributes_from({"speaker": speaker}) and not _NOBODY.fullmatch(speaker.lower())
    return _AUGMENTED.sub("", speaker) if is_given else ""
