from types import SimpleNamespace

import pytest

from fedasr.planning.plan import Truth
from fedasr.statistics.wer import WordErrors, count_errors, words_of
from server.questions.text import _reading, _Texts


@pytest.mark.parametrize(
    ("language", "said", "heard", "rate", "metric"),
    [
        ("en", "Mr. Smith paid $5.", "MISTER SMITH PAID FIVE DOLLARS", 0, "WER"),
        (
            "en",
            "It\N{RIGHT SINGLE QUOTATION MARK}s 2 o'clock, Zoë!",
            "it is two o'clock zoe",
            0,
            "WER",
        ),
        ("eng", "I won't go", "I will not stay", 1 / 4, "WER"),
        ("zh", "今天天气很好。", "今天 天汽很好", 1 / 6, "CER"),
        ("ja", "コーヒーを飲む", "コーヒーも飲む", 1 / 7, "CER"),
        ("th", "ไม่ดี", "ไม้ดี", 1 / 5, "CER"),
        ("hi", "दिन", "दीन", 1, "WER"),
        ("en", "दिन", "दीन", 1, "WER"),
        ("hi", "अच्छा दिन।", "अच्छा दिन", 0, "WER"),
        ("de", "2 schöne Tage", "zwei schone Tage!", 1 / 3, "WER"),
        ("de", "25", "2,5", 2, "WER"),
        ("ru", "мой", "мои", 1, "WER"),
        ("fr", "e\N{COMBINING ACUTE ACCENT}te\N{COMBINING ACUTE ACCENT}", "Été", 0, "WER"),
    ],
)
def test_errors_are_counted_as_the_language_is_written(language, said, heard, rate, metric):
    errors = count_errors(["a"], [said], [heard], language)
    assert (errors.rate, errors.metric) == (pytest.approx(rate), metric)


@pytest.mark.parametrize(
    ("language", "said", "heard"),
    [
        ("ar", "ذَهَبَ الوَلَدُ إِلَى السُّوقِ", "ذهب الولد إلى السوق"),
        ("ar", "أكل الولـــد ٣", "اكل الولد 3"),
        ("he", "שָׁלוֹם", "שלום"),
        ("fa", "کتابی", "كتابي"),
        ("ru", "ёлка больша\N{COMBINING ACUTE ACCENT}я", "елка большая"),
        ("tr", "İşte ışık", "işte IŞIK"),  # noqa: RUF001
        ("de", "Das Rad kostet 2.400 Euro", "Das Rad kostet 2400 Euro"),
        ("de", "[noise] mach die tür auf <unk>", "Mach die Tür auf."),
        ("de", "die Straße (links)", "DIE STRASSE LINKS"),
        ("fr", "1\N{NARROW NO-BREAK SPACE}200 000 d\u02bceau", "1200000 d'eau"),
        ("hi", "1,00,000 लोग", "१००००० लोग"),
        *(("en", f"i don{sign}t know", "I don't know") for sign in "\u2018\u02bc`\xb4"),
        ("en", "she said \u2018stop\u2019", "she said stop"),
    ],
)
def test_another_spelling_is_no_error(language, said, heard):
    assert count_errors(["a"], [said], [heard], language).errors == [0]


def test_british_spelling_is_no_error_where_the_model_has_a_table():
    assert words_of("a grey colour", "en", {"grey": "gray", "colour": "color"}) == "a gray color"


def test_a_runaway_has_more_errors_than_words():
    assert WordErrors(list("abc"), [5, 6, 0], [5, 5, 5]).runaways == {1}


def test_a_text_that_was_read_is_scored_in_characters_too():
    said = ["今天天气很好", "我们明天再见"]
    model = SimpleNamespace(language="zh")
    truth = Truth(labels={}, texts={"a": said[:1], "b": said[1:]})
    texts = _Texts(model, truth, ["a", "b"])
    scores = _reading(texts, ["a", "b"], said, ["今天天汽很好", said[1]])
    assert (scores["wer"], scores["metric"]) == (1 / 12, "CER")
