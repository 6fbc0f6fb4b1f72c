"""Transcripts, rewritten in the characters that a model can spell."""

import re
import unicodedata
from collections.abc import Collection, Iterator
from functools import partial

from fedasr.errors import UnusableUtterance

_ENGLISH_NUMBER = re.compile(r"(\d{1,3}(?:,\d{3})+|\d+)(?:\.(\d+)|(st|nd|rd|th)\b)?", re.IGNORECASE)
_LONGEST_AMOUNT = 15


def spell(text: str, alphabet: Collection[str], language: str) -> str:
    """Match the alphabet's case, read out digits, and drop the accents that it lacks."""

    def closest(character: str) -> str:
        for candidate in _spellings(character):
            for cased in (candidate, candidate.upper(), candidate.lower()):
                if all(letter in alphabet for letter in cased):
                    return cased
        return " "

    text = unicodedata.normalize("NFC", text)
    if "0" not in alphabet:
        if language == "en":
            text = _ENGLISH_NUMBER.sub(_read_english, text)
        text = re.sub(r"\d+", partial(_read_digits, language=language), text)
    return " ".join("".join(map(closest, text)).split())


def _spellings(character: str) -> Iterator[str]:
    yield character
    if not character.isascii():
        # Imported late, like num2words, so that plain text trains where only torch is installed.
        from anyascii import anyascii

        yield anyascii(character)


def _in_words(number: int, **options: str | bool) -> str:
    from num2words import num2words

    return num2words(number, **options)


def _read_english(number: re.Match[str]) -> str:
    whole, decimals, ordinal = number[1].replace(",", ""), number[2], number[3]
    if ordinal and len(whole) <= _LONGEST_AMOUNT:
        return f" {_in_words(int(whole), ordinal=True)} "
    return f"{whole} point {' '.join(decimals)}" if decimals else whole


def _read_digits(number: re.Match[str], language: str) -> str:
    digits = number[0]
    is_amount = len(digits) <= _LONGEST_AMOUNT and not digits.startswith("0")
    try:
        words = [
            _in_words(int(part), lang=language) for part in ([digits] if is_amount else digits)
        ]
    except NotImplementedError as error:
        raise UnusableUtterance(f"digits cannot be read out in language {language!r}") from error
    return f" {' '.join(words)} "
