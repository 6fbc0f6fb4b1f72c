import json
import shutil

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from fedasr.corpora.audio import read_audio
from fedasr.corpora.demo import demo_manifest
from fedasr.corpora.headers import MAX_BYTES
from fedasr.corpora.reading import read_corpus
from fedasr.corpora.utterances import Utterance
from fedasr.corpora.values import attributes_from, canonical, matches
from fedasr.errors import InputError, UnusableUtterance
from fedasr.storage.files import folder_name
from tests.speech import voice, write_ravdess, write_voice

CLEAN = 'path,text,speaker,gender\nclips/a.wav,"Well, hi",ann,female\nclips/b.wav,Go,bo,male\n'
SAVED_FORMS = {
    "semicolons": "path;text;speaker;gender\nclips/a.wav;Well, hi;ann;f\nclips/b.wav;Go;bo;m",
    "tabs": "path\ttext\tspeaker\tgender\nclips/a.wav\tWell, hi\tann\tf\nclips/b.wav\tGo\tbo\tm\n",
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title and empty rows": "My corpus,,,\n\n" + CLEAN.replace("\nclips/b", "\n,,,\n\nclips/b"),
    "letter case and spaces": CLEAN.replace("gender", " Gender").replace(",male", ",Male "),
    "Windows paths": CLEAN.replace("/", "\\"),
    "unnamed columns": CLEAN.replace("\n", ",,\n"),
}


def read(folder, text, name="corpus.csv", columns=()):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_corpus(str(folder / name), columns)


def described(corpus):
    return [(u.path, u.text, u.speaker, dict(u.attributes)) for u in corpus.utterances]


@pytest.mark.parametrize("text", SAVED_FORMS.values(), ids=SAVED_FORMS)
def test_a_manifest_reads_the_same_however_it_was_saved(tmp_path, text):
    assert described(read(tmp_path, text)) == [
        (tmp_path / "clips/a.wav", "Well, hi", "ann", {"gender": "female"}),
        (tmp_path / "clips/b.wav", "Go", "bo", {"gender": "male"}),
    ]


def test_json_lines_take_mapped_column_names(tmp_path):
    row = json.dumps({"file": "a.wav", "sentence": "Hi", "speaker": 7, "age": 31.0, "x": None})
    corpus = read(tmp_path, row, "corpus.jsonl", ["path=file", "text=sentence"])
    assert described(corpus) == [(tmp_path / "a.wav", "Hi", "7", {"age": "31"})]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace('"', ""), "line 2: more cells"),
        (CLEAN.replace('hi"', "hi"), "check its quotes"),
        (CLEAN.replace("speaker", "who"), "no column speaker"),
        (CLEAN.replace("gender", "Text"), "two columns"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("", "no column"),
    ],
)
def test_an_ambiguous_manifest_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, text)


def test_a_manifest_past_the_limit_is_refused_by_its_size(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(InputError, match="over the limit"):
        read_corpus(str(tmp_path / "huge.csv"))


def test_one_speaker_in_two_spellings_is_one_and_a_row_without_text_is_reported(tmp_path):
    corpus = read(tmp_path, CLEAN + "c.wav,Hi,ANN,female\nd.wav,,dee,female\n")
    assert [u.speaker for u in corpus.utterances] == ["ann", "bo", "ann"]
    assert [(s.path, s.reason) for s in corpus.skipped] == [("d.wav", "line 5 has no text")]


def test_common_voice_keeps_bare_quotation_marks(tmp_path):
    (tmp_path / "validated.tsv").write_text(
        "client_id\tpath\tsentence\tage\tgender\taccents\n"
        'abc\ta.mp3\t"Go, he said\t\tmale_masculine\tScottish\n'
    )
    assert described(read_corpus(f"commonvoice:{tmp_path}")) == [
        (tmp_path / "clips/a.mp3", '"Go, he said', "abc", {"gender": "male", "accent": "scottish"})
    ]


def test_saa_survives_its_table(tmp_path):
    (tmp_path / "reading-passage.txt").write_bytes(b"Please  call.\r\n")
    (tmp_path / "speakers_all.csv").write_text(
        "age,filename,native_language,sex,country,file_missing?,,,\n"
        "22.5,english1,english,famale,,FALSE,,,\n0,synthesized1,synthesized,male,,FALSE,,,\n"
        "30,dutch1,dutch,male,nl,FALSE,,,\n50,dutch1,dutch,female,nl,TRUE,,,\n"
        "30,twi1,twi,male,gh,FALSE,,,\n40,twi1,twi,female,gh,FALSE,,,\n30,zulu1,zulu,male,za,FALSE,,,\n"
    )
    for name in ("english1", "synthesized1", "dutch1", "twi1"):
        write_voice(tmp_path / "recordings" / f"{name}.mp3")
    corpus = read_corpus(f"saa:{tmp_path}")
    found = {u.speaker: (u.attributes["gender"], u.attributes["accent"]) for u in corpus.utterances}
    assert found == {"english1": ("female", "native"), "dutch1": ("male", "non-native")}
    assert corpus.utterances[0].text == "Please call."
    assert len(corpus.skipped) == 2


def test_ravdess_leaves_out_song_and_second_copies(tmp_path):
    write_ravdess(tmp_path / "a", actors=2, emotions=[5])
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    write_voice(tmp_path / "03-02-05-01-01-01-01.wav")
    corpus = read_corpus(f"ravdess:{tmp_path}")
    found = [(u.attributes["gender"], u.attributes["emotion"]) for u in corpus.utterances]
    assert found == [("male", "angry"), ("female", "angry")]
    assert len(corpus.notes) == 2


def test_kaldi_finds_audio_above_its_folder_and_never_runs_a_command(tmp_path):
    audio, marker = write_voice(tmp_path / "WAVE" / "001.WAV"), tmp_path / "ran"
    (data := tmp_path / "train").mkdir()
    (data / "wav.scp").write_text(f"001\tWAVE/001.WAV\n002 touch {marker} |\n")
    (data / "text").write_text("001\tHELLO THERE\n002 NO\n")
    (data / "utt2spk").write_text("001 0007\n002 0007\n")
    (data / "spk2gender").write_text("0007\tf\n")
    corpus = read_corpus(f"kaldi:{tmp_path}")
    assert described(corpus) == [(audio, "HELLO THERE", "0007", {"gender": "female"})]
    assert "never run" in corpus.skipped[0].reason
    assert not marker.exists()


def test_kaggles_torgo_takes_its_prompts_from_a_table(tmp_path):
    for name in ("F01_Session1_0006", "MC01_Session2_3_0001", "MC01_Session1_0009"):
        write_voice(tmp_path / "torgo_data" / "some" / f"{name}.wav")
    with pytest.raises(InputError, match="holds no prompts"):
        read_corpus(f"torgo:{tmp_path}")
    (tmp_path / "torgo.csv").write_text(
        "session,audio,text,speaker_id\n"
        "a,/F01/Session1/wav_arrayMic/0006.wav,ONE,F01\n"
        "b,/MC01/Session2_3/wav_headMic/0001.wav,TWO,MC01\n"
    )
    corpus = read_corpus(f"torgo:{tmp_path}")
    found = {(u.speaker, u.text, u.attributes["dysarthria"]) for u in corpus.utterances}
    assert found == {("F01", "ONE", "dysarthric"), ("MC01", "TWO", "control")}
    assert [skip.reason for skip in corpus.skipped] == ["it has no prompt"]


def test_torgo_uses_each_utterance_once_and_only_with_a_transcript(tmp_path):
    prompts = {
        "1": "both", "2": "xxx", "3": "input/images/cat.jpg", "4": "[say Ah repeatedly]",
        "5": "tear [as in eye]", "6": "be\x1b[Dat", "7": "empty",
    }  # fmt: skip
    session, control = tmp_path / "M" / "M01" / "Session2_3", tmp_path / "FC02" / "Session2"
    for folder in (session, control):
        (folder / "prompts").mkdir(parents=True)
    for number in [*prompts, "8"]:
        for microphone in ("wav_arrayMic", "wav_headMic"):
            write_voice(session / microphone / f"{number}.wav")
    for number, prompt in prompts.items():
        (session / "prompts" / f"{number}.txt").write_text(prompt)
    soundfile.write(session / "wav_arrayMic" / "7.wav", np.zeros(0), 16_000)
    write_voice(control / "wav_arrayMic" / "1.wav")
    (control / "prompts" / "1.txt").write_text("alone")

    corpus = read_corpus(f"torgo:{tmp_path}")
    assert {
        u.text: (u.attributes["dysarthria"], u.attributes["microphone"]) for u in corpus.utterances
    } == {
        "alone": ("control", "array"),
        "both": ("dysarthric", "array"),
        "tear": ("dysarthric", "array"),
        "beat": ("dysarthric", "array"),
        "empty": ("dysarthric", "head"),
    }
    assert len(corpus.utterances) == 5
    assert len(corpus.skipped) == 4


def test_the_demo_is_synthetic_and_has_a_manifest():
    demo = read_corpus("demo")
    assert demo.synthetic
    assert len({read_audio(u).recording.digest for u in demo.utterances}) == 48
    assert described(read_corpus(str(demo_manifest(demo)))) == described(demo)


def test_the_real_corpora_load(real_data):
    specs = {"saa:{}/saa": 484, "ravdess:{}/ravdess": 24, "kaldi:{}/speechocean762": 67}
    for spec, speakers in specs.items():
        utterances = read_corpus(spec.format(real_data)).utterances
        assert len({u.speaker for u in utterances}) >= speakers - 5
        assert read_audio(utterances[0]).recording.seconds > 1


@pytest.mark.parametrize(
    ("suffix", "rate"),
    [("wav", 8000), ("wav", 96_000), ("flac", 22_050), ("ogg", 48_000), ("mp3", 44_100)],
)
def test_any_format_and_rate_keeps_its_pitch(tmp_path, suffix, rate):
    tone = np.sin(2 * np.pi * 440 * np.arange(rate) / rate) / 2
    soundfile.write(path := tmp_path / f"a.{suffix}", np.stack([tone, tone], axis=1), rate)
    samples = read_audio(Utterance(path, "a", "a")).at_rate(16_000)
    assert np.abs(np.fft.rfft(samples, 16_000)).argmax() == 440


@pytest.mark.parametrize(
    ("samples", "rate", "reason"),
    [
        (np.zeros(0), 16_000, "shorter"),
        (voice("a")[:160], 16_000, "shorter"),
        (np.zeros(16_000), 16_000, "silent"),
        (np.full(16_000, np.nan), 16_000, "not all finite"),
        (voice("a", seconds=2), 100, "longer than the limit"),
    ],
)
def test_unusable_audio_says_why(tmp_path, samples, rate, reason):
    soundfile.write(path := tmp_path / "a.wav", samples, rate, subtype="FLOAT")
    with pytest.raises(UnusableUtterance, match=reason):
        read_audio(Utterance(path, "a", "a"))


@pytest.mark.parametrize(
    ("attribute", "typed", "meant"),
    [
        ("gender", "Male.", "male"),
        ("gender", "\N{FULLWIDTH LATIN CAPITAL LETTER F}", "female"),
        ("gender", "\x1b[32mmale\x1b[0m", "male"),
        ("gender", "#REF!", None),
        ("age", "\N{FULLWIDTH DIGIT TWO}\N{FULLWIDTH DIGIT ONE}", "21"),
        ("age", "2.10E+01", "21"),
        ("age", "22.5", "22.5"),
    ],
)
def test_a_label_as_typed_makes_no_class_of_its_own(attribute, typed, meant):
    assert attributes_from({attribute: typed}).get(attribute) == meant


def test_a_band_holds_its_ends_and_fractions_of_its_last_year():
    assert [matches(age, "18-24") for age in ("17", "18", "24.5", "25")] == [
        False,
        True,
        True,
        False,
    ]


@given(st.text())
def test_a_canonical_value_is_its_own_canonical_form(text):
    assert canonical("gender", canonical("gender", text)) == canonical("gender", text)


@given(st.text())
def test_any_text_makes_one_harmless_folder_name(text):
    name = folder_name(text)
    assert 0 < len(name) < 70
    assert not set(name) & set("./\\\0 ")
