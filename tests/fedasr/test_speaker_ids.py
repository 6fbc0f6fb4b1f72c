"""An id has to be one person."""

import pytest

from fedasr.corpora.reading import absolute_spec
from fedasr.errors import InputError
from fedasr.options.base import Speech
from fedasr.planning.labels import read_labels
from fedasr.planning.sources import Source
from tests.layouts import lines
from tests.speech import write_table, write_workbook


def read(spec):
    return Source().corpus(spec, ())


def manifest(folder, speaker, path="{n}.wav", gender="{own}", **more):
    """Four people speak twice each. `own` is a person's gender, and `mixed` varies in a person."""
    cells = {"path": path, "text": "go", "speaker": speaker, "gender": gender, **more}
    rows = []
    for n in range(8):
        facts = {"n": n, "person": n // 2, "own": "fm"[n // 4], "mixed": "fm"[n % 2]}
        rows.append({name: cell.format(**facts) for name, cell in cells.items()})
    return str(write_table(folder / "m.csv", rows))


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"speaker": "{person},23457E+17"}, "a spreadsheet has rounded 0,23457E"),
        ({"speaker": "12345678901234{person}000"}, "a spreadsheet has rounded"),
        ({"speaker": "SPEAKER_0{person}"}, "a diarizer's label"),
        ({"speaker": "{n}.wav"}, "0.wav is the name of an utterance"),
        ({"speaker": "U{n}", "utt_id": "U{n}"}, "U0 is the name of an utterance"),
        ({"speaker": "Utt_{n}"}, "Utt_0 is the name of an utterance"),
        ({"speaker": "p{person}_{n}", "gender": "", "team": "{own}", "snr": "{n}"}, "share 'p0'"),
        ({"speaker": "p{person}-0{n}"}, "2 of them share 'p0'"),
        ({"speaker": "S0{person}W0{n}"}, "2 of them share 's00'"),
        ({"speaker": "1{person}-19{n}-0001"}, "2 of them share '10'"),
        ({"speaker": "p{person}_00{n}_mic1"}, "2 of them share 'p0'"),
        ({"speaker": "{n}", "path": "reader{person}/{n}.wav"}, "share 'reader0'"),
        ({"speaker": "{n}", "path": "call{person}.wav", "start": "{n}"}, "share 'call0.wav'"),
    ],
)
def test_ids_that_name_no_people_are_refused_until_the_user_says_they_do(tmp_path, cells, cause):
    spec = manifest(tmp_path, **cells)
    with pytest.raises(InputError, match=f"{cause}.*add :ids=people"):
        read(spec)
    assert len(read(absolute_spec(f"{spec}:ids=people")).utterances) == 8


@pytest.mark.parametrize(
    "cells",
    [
        {"speaker": "s{n}", "path": "s{n}.wav"},
        {"speaker": "12345678901234567{n}"},
        {"speaker": "{person}f{n}c07ab3", "gender": ""},
        {"speaker": "site{person}_{n}", "path": "site{person}/{n}.wav", "gender": "{mixed}"},
        {"speaker": "site{person}_{n}", "gender": "", "ill": "{mixed}", "split": "train"},
        {"speaker": "tongue{person}_{n}", "accent": "Tongue{person}"},
    ],
)
def test_one_recording_for_each_person_is_read(tmp_path, cells):
    assert len({u.speaker for u in read(manifest(tmp_path, **cells)).utterances}) == 8


def test_kaldis_advice_for_unknown_speakers_is_refused(tmp_path):
    for name, value in {"wav.scp": "{}.wav", "text": "go", "utt2spk": "{}"}.items():
        lines(tmp_path / name, [f"{id_} {value.format(id_)}" for id_ in "ab"])
    with pytest.raises(InputError, match="2 utterances have their own id as their speaker"):
        read(f"kaldi:{tmp_path}")


def test_node_ids_that_a_workbook_has_rounded_are_refused(tmp_path):
    path = write_workbook(tmp_path / "l.xlsx", [["speaker", "gender"], [2**63 + 1, "f"]])
    with pytest.raises(InputError, match=r"rounded 9\.22"):
        read_labels(Speech(str(path), "gender"))
