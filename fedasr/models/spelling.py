"""Transcripts, rewritten in the characters that a model can spell."""

import re
import unicodedata
from collections.abc import Collection, Iterator
from functools import partial

from fedasr.errors import UnusableUtterance

_ENGLISH_NUMBER = re.compile(r"(\d+)(?:\.(\d+)|(st|nd|rd|th)\b)", re.IGNORECASE)
_ENGLISH_PRICE = re.compile(r"([$£€])\s?(\d+(?:,\d{3})*(?:\.\d+)?(?: (?:thousand|[mb]illion))?)")
# The other languages that num2words reads have a decimal comma.
_DECIMAL_POINT = ("en", "am", "ar", "bn", "fa", "he", "hi", "ja", "kn", "ko", "te", "th", "zh")
_DECIMAL_POINT_REGIONS = re.compile(r"es[-_](mx|us|pr|do|gt|hn|ni|pa|sv)", re.IGNORECASE)
_CURRENCIES = {"$": "dollar", "£": "pound", "€": "euro"}
_SIGNS = {"&": "and", "%": "percent", "°": "degrees"}
_LONGEST_AMOUNT, _LETTERS_SHOWN = 15, 8


def spell(text: str, alphabet: Collection[str], language: str) -> str:
    """Match the alphabet's case, read out digits, and drop the accents and punctuation it lacks.

    What is spoken and has no spelling, such as another script, raises `UnusableUtterance`.
    """

    def closest(character: str) -> str:
        for candidate in _spellings(character):
            for cased in (candidate, candidate.upper(), candidate.lower()):
                if all(letter in alphabet for letter in cased):
                    return cased
        kind = unicodedata.category(character)
        is_spoken = character in _SIGNS or kind == "Sc" or kind[0] in "LMN"
        return character if is_spoken else " "

    text = unicodedata.normalize("NFC", text)
    is_english = language[:3] in ("en", "eng", "en-", "en_")
    if is_english:
        text = _read_english_signs(text, alphabet)
    if "0" not in alphabet:
        text = _read_numbers(text, "en" if is_english else language)
    text = " ".join("".join(map(closest, text)).split())
    if lacking := [c for c in dict.fromkeys(text) if c != " " and c not in alphabet]:
        raise UnusableUtterance(
            "the model cannot spell the transcript (is --language right?): "
            f"it has no {' '.join(lacking[:_LETTERS_SHOWN])}"
        )
    return text


def check_spelled(text: str, decoded: str) -> None:
    """A tokenizer turns what it does not know into `<unk>` or nothing, without a word."""
    if letters_of(text) != letters_of(decoded):
        # Single letters only, as this reason is shown and the sentence is personal data.
        lost = sorted(set(letters_of(text)) - set(letters_of(decoded)))[:10]
        how = f"its labels lack {' '.join(lost)}" if lost else "its labels read otherwise"
        raise UnusableUtterance(f"the model cannot spell the transcript: {how}")


def letters_of(text: str) -> str:
    """Returns its letters, digits and marks, in one case."""
    folded = unicodedata.normalize("NFKC", text.upper().casefold())
    return "".join(c for c in folded if unicodedata.category(c)[0] in "LMN")


def _spellings(character: str) -> Iterator[str]:
    """Yields the closest first. Only the Latin script is rewritten in plain Latin letters."""
    yield character
    if character.isascii():
        return
    decomposed = unicodedata.normalize("NFKD", character)
    yield decomposed
    yield "".join(part for part in decomposed if not unicodedata.combining(part))
    kind = unicodedata.category(character)
    if kind[0] == "P" or kind in ("Lm", "Cf") or "LATIN" in unicodedata.name(character, ""):
        # Imported late, like num2words, so that plain text trains where only torch is installed.
        from anyascii import anyascii

        yield anyascii(character)


def _read_english_signs(text: str, alphabet: Collection[str]) -> str:
    def read(price: re.Match[str]) -> str:
        if price[1] in alphabet:
            return price[0]
        unit = _CURRENCIES[price[1]]
        return f" {price[2]} {unit if price[2] == '1' else unit + 's'} "

    text = _ENGLISH_PRICE.sub(read, text)
    for sign, word in _SIGNS.items():
        text = text if sign in alphabet else text.replace(sign, f" {word} ")
    return text


def _read_numbers(text: str, language: str) -> str:
    has_point = language[:2] in _DECIMAL_POINT or _DECIMAL_POINT_REGIONS.fullmatch(language)
    point, comma = (r"\.", ",") if has_point else (",", r"\.")
    # In English, 5 100 is more likely two numbers than one.
    space = r"\s(?=0)" if language == "en" else r"\s"
    thousands = rf"(?:{comma}\d\d)*(?:{comma}|{space}|['\u2019])\d{{3}}"
    grouped = rf"(?<![\d.,])[1-9]\d?\d?(?:{thousands})+(?!\d)"
    text = re.sub(grouped, lambda number: re.sub(r"\D", "", number[0]), text)
    if language == "en":
        text = _ENGLISH_NUMBER.sub(_read_english, text)
    number = rf"(?<![\d.,])(\d{{1,9}}){point}(\d{{1,4}})(?![.,]?\d)|\d+"
    return re.sub(number, partial(_read_digits, language=language), text)


def _read_english(number: re.Match[str]) -> str:
    from num2words import num2words

    whole, decimals, ordinal = number.groups()
    if ordinal and len(whole) <= _LONGEST_AMOUNT:
        return f" {num2words(int(whole), ordinal=True)} "
    return f"{whole} point {' '.join(decimals)}" if decimals else whole


def _read_digits(number: re.Match[str], language: str) -> str:
    from num2words import num2words

    digits = number[0]
    is_amount = len(digits) <= _LONGEST_AMOUNT and not digits.startswith("0")
    parts = [digits] if is_amount else digits
    try:
        # num2words would go by the first two letters, and read Estonian, "est", as Spanish.
        if language[2:3].isalpha():
            raise NotImplementedError
        values = [float(f"{number[1]}.{number[2]}")] if number[2] else map(int, parts)
        words = [num2words(value, lang=language) for value in values]
    except NotImplementedError as error:
        raise UnusableUtterance(f"digits cannot be read out in language {language!r}") from error
    return f" {' '.join(words)} "
