"""What a row of any corpus has to pass: one person, and words that were spoken."""

import re
from functools import lru_cache

from fedasr.corpora.values import attributes_from, tidy
from fedasr.errors import UnusableUtterance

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


def checked_row(text: str, speaker: str) -> tuple[str, str]:
    """Returns the words that were spoken and who spoke them, or raises `UnusableUtterance`."""
    if not (person := _person(speaker)):
        raise UnusableUtterance(f"its speaker {tidy(speaker)!r} is a placeholder, and no person")
    return spoken_words(text), person


def spoken_words(text: str) -> str:
    if len(text) > _LONGEST_TEXT:
        raise UnusableUtterance(f"its transcript has over {_LONGEST_TEXT:,} characters")
    words, tags = _NOT_SPOKEN.subn(" ", text)
    if tags and not re.search(r"\w", words):
        raise UnusableUtterance("its transcript has only tags, and no spoken word")
    return re.sub(r" (?=[,.?!])", "", tidy(words)) if tags else text


@lru_cache(maxsize=256)
def _person(speaker: str) -> str:
    """Empty for a placeholder, under which many people would count as one."""
    is_given = attributes_from({"speaker": speaker}) and not _NOBODY.fullmatch(speaker.lower())
    return _AUGMENTED.sub("", speaker) if is_given else ""
