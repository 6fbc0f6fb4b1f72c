"""Every format gives one audit, and what is particular to each."""

import json
import shutil
import sys

import datasets
import lhotse
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather
from pydantic import TypeAdapter

import fedasr
from fedasr.corpora.audio import read_audio
from fedasr.corpora.kaldi import Piped, read_pipe
from fedasr.corpora.reading import absolute_spec, read_corpora, read_corpus
from fedasr.errors import InputError, UnusableUtterance
from fedasr.planning.sources import Inventory
from fedasr.skips import total
from tests.layouts import (
    CLIPS,
    FORMATS,
    audiofolder,
    csv,
    cuts,
    kaldi,
    kaldi_segments,
    lhotse_cuts,
    lines,
    parquet,
    rows,
)
from tests.speech import write_table


@pytest.fixture(autouse=True)
def _own_datasets_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))


def test_the_same_eight_recordings_give_the_same_audit_in_every_format(
    options, shallow_models, tmp_path, no_figures
):
    options |= {"model": shallow_models["wav2vec2"], "folds": 2}

    def audit(write):
        (folder := tmp_path / write.__name__).mkdir()
        return fedasr.audit(**options | {"corpus": write(folder), "attack": "centroid"})

    expected = audit(csv)
    assert (expected.n_speakers, expected.run.trained) == (8, 8)
    for write in FORMATS:
        result = audit(write)
        # An update is found in the store only if its samples and its text are the same.
        assert (result.run.stored, result.skipped) == (8, []), write.__name__
        assert (result.attacks, result.baselines) == (expected.attacks, expected.baselines)
        assert result.classes == expected.classes


@pytest.mark.parametrize("write", FORMATS)
def test_a_client_finds_each_utterance_by_its_handle(tmp_path, write):
    spec = absolute_spec(str(write(tmp_path)))
    held = read_corpora([str(csv(tmp_path / "other")), spec], ())
    planned = list(read_corpus(spec).utterances)
    assert [held.find(utterance.handle) for utterance in planned] == planned
    heard = {u.speaker: read_audio(u).samples * 2**15 for u in planned}
    assert all(np.array_equal(heard[clip.speaker], clip.samples) for clip in CLIPS)


def test_a_nodes_inventory_keeps_where_its_audio_is(tmp_path):
    corpus, adapter = read_corpus(str(parquet(tmp_path))), TypeAdapter(Inventory)
    received = adapter.validate_json(adapter.dump_json(Inventory.of(corpus)))
    assert [utterance for utterance, _ in received.measured] == list(corpus.utterances)
    assert len({summary.recording for _, summary in received.measured}) == 8


@pytest.mark.parametrize(
    ("write", "library", "extra"),
    [(audiofolder, "datasets", "hf"), (lhotse_cuts, "lhotse", "lhotse")],
)
def test_a_missing_extra_is_a_message_with_its_command(
    tmp_path, monkeypatch, write, library, extra
):
    spec = write(tmp_path)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(InputError, match=rf"pip install '\.\[{extra}\]'"):
        read_corpus(spec)


@pytest.mark.parametrize(
    "name", ["{}.parquet", "{}.xlsx", "{}.json", "lhotse:{}.jsonl.gz", "librispeech:{}", "hf:{}"]
)
def test_a_damaged_corpus_is_bad_input(tmp_path, name):
    spec = name.format(tmp_path / "a")
    (tmp_path / spec.rpartition("/")[2]).write_bytes(b"PAR1 and no more")
    with pytest.raises(InputError, match=str(tmp_path)):
        read_corpus(spec)


def test_cuts_that_are_not_the_speech_as_it_was_said_are_skipped(tmp_path):
    kept, fast, mixed, part, piped, *_ = cuts(tmp_path)
    source = lhotse.AudioSource("command", [0, 1], f"touch {tmp_path / 'ran'}")
    piped.recording = lhotse.utils.fastcopy(piped.recording, sources=[source])
    changed = [
        fast.perturb_speed(1.1),
        mixed.mix(kept),
        part.truncate(duration=part.duration - 0.2),
    ]
    lhotse.CutSet([kept, *changed, piped]).to_file(path := tmp_path / "cuts.jsonl")
    corpus = read_corpus(f"lhotse:{path}")
    assert ([u.speaker for u in corpus.utterances], total(corpus.skipped)) == (["101"], 5)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("command", "piped"),
    [
        ("flac -cds 'my file.flac' |", Piped("my file.flac")),
        ("/opt/sph2pipe -f wav -p -c 1 a.sph|", Piped("a.sph", 0)),
        ("sox a.mp3 -t wav -r 16k -b 16 -e signed - |", Piped("a.mp3")),
        ("cat a.wav | sox -t wav - -t wav - remix 2 |", Piped("a.wav", 1)),
        ("ffmpeg -v 8 -i a.m4a -f wav -ar 16000 -ac 1 pipe:1 2>/dev/null |", Piped("a.m4a")),
        ("sox a.wav -t wav - speed 0.9 |", None),
        ("sox a.wav -t wav - trim 1 2 |", None),
        ("sox a.wav b.wav -t wav - |", None),
        ("sox -r 8000 a.wav -t wav - |", None),
        ("ffmpeg -ss 3 -i a.m4a -f wav - |", None),
        ("flac -cds --until=100 a.flac |", None),
        ("cat a.wav | wav-reverberate - - |", None),
        ("cat a.wav; cat b.wav |", None),
        ("cat 'a.wav |", None),
        ("|", None),
    ],
)
def test_a_command_stands_for_its_file_only_if_it_does_no_more_than_decode(command, piped):
    if piped:
        assert read_pipe(command) == piped
    else:
        with pytest.raises(UnusableUtterance, match="never run"):
            read_pipe(command)


def test_a_corpus_without_any_usable_audio_fails_fedasr_data(run, tmp_path):
    done = run("data", kaldi(tmp_path, [f"u{c.speaker} gone.ark:7" for c in CLIPS]))
    assert done.code == 2
    assert "8 skipped" in done.text


def test_kaldis_augmented_copies_are_no_new_speakers(tmp_path):
    spec = kaldi(tmp_path, [f"u{clip.speaker} a.wav" for clip in CLIPS])
    lines(tmp_path / "data/utt2uniq", ["u101 u101", "u102 u101", "u103 gone", "u104 gone"])
    corpus = read_corpus(spec)
    assert [u.speaker for u in corpus.utterances][:4] == ["101", "103", "103", "105"]
    assert [(s.path, s.reason[:17]) for s in corpus.skipped] == [("u102", "an augmented copy")]


def test_every_layouts_rows_are_checked_and_a_bad_one_costs_only_itself(tmp_path):
    spec = kaldi_segments(tmp_path)
    for name, old, new in [
        ("text", "RED A", "[noise] RED A"),
        ("utt2spk", " 102", " unknown"),
        ("segments", "u103 call", "u103 call soon"),
    ]:
        (path := tmp_path / "data" / name).write_text(path.read_text().replace(old, new))
    corpus = read_corpus(spec)
    assert (corpus.utterances[0].text, len(corpus.utterances), total(corpus.skipped)) == (
        *("RED A", 6, 2),
    )


def test_a_damaged_cut_costs_only_itself(tmp_path):
    entries = [cut.to_dict() for cut in cuts(tmp_path)]
    entries[0]["supervisions"][0]["start"] = None
    entries[1]["start"] = float("nan")
    del entries[2]["duration"]
    corpus = read_corpus(f"lhotse:{lines(tmp_path / 'c.jsonl', [*map(json.dumps, entries), '{'])}")
    assert (len(corpus.utterances), total(corpus.skipped)) == (5, 4)


@pytest.mark.parametrize("name", ["cuts.json", "cuts.yaml.gz"])
def test_cuts_in_one_list_are_read_too(tmp_path, name):
    lhotse.CutSet(cuts(tmp_path)).to_file(tmp_path / name)
    assert len(read_corpus(f"lhotse:{tmp_path / name}").utterances) == 8


def test_arrows_file_format_is_read(tmp_path):
    table = pa.Table.from_pylist(rows(tmp_path))
    feather.write_feather(table, tmp_path / "m.arrow", compression="lz4")
    assert [u.text for u in read_corpus(str(tmp_path / "m.arrow")).utterances] == [
        clip.text for clip in CLIPS
    ]


def test_an_audiofolder_is_whole_though_a_name_looks_like_a_split(tmp_path):
    table, name = rows(tmp_path, "audio_file_name"), "dev_1.wav"
    (tmp_path / table[0]["audio_file_name"]).rename(tmp_path / name)
    table[0]["audio_file_name"] = name
    write_table(tmp_path / "metadata.csv", table)
    for other in (".backup/metadata.csv", "metadata.xlsx"):
        lines(tmp_path / other, ["{}"])
    assert [u.path.is_file() for u in read_corpus(f"hf:{tmp_path}").utterances] == [True] * 8


def test_an_audiofolder_in_a_zip_archive_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "EXTRACTED_DATASETS_PATH", tmp_path / "cache")
    audiofolder(tmp_path / "loose")
    shutil.make_archive(tmp_path / "set/train", "zip", tmp_path / "loose")
    utterances = read_corpus(f"hf:{tmp_path / 'set'}").utterances
    assert [u.path.is_file() and u.path.is_relative_to(tmp_path) for u in utterances] == [True] * 8


def test_a_kaldi_path_keeps_its_accents_and_spaces(tmp_path):
    (path := tmp_path / "cafe\u0301  1\u00a0.wav").touch()
    assert read_corpus(kaldi(tmp_path, [f"u101\t{path} "])).utterances[0].path == path


def test_a_cell_that_python_cannot_hold_is_empty(tmp_path):
    when = pa.array([2**62] + [0] * 7, pa.timestamp("ms"))
    table = pa.Table.from_pylist(rows(tmp_path)).append_column("when", when)
    pq.write_table(table, path := tmp_path / "m.parquet")
    assert ["when" in u.attributes for u in read_corpus(str(path)).utterances] == [False] + [
        True
    ] * 7
