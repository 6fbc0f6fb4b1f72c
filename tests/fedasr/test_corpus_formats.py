"""The same eight recordings in every format, and what is particular to each format."""

import gzip
import json
import shutil
import sys
from types import SimpleNamespace

import datasets
import huggingface_hub
import lhotse
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from pydantic import TypeAdapter

import fedasr
from fedasr.corpora.audio import read_audio
from fedasr.corpora.pipes import Piped, read_pipe
from fedasr.corpora.reading import absolute_spec, read_corpora, read_corpus
from fedasr.errors import InputError, UnusableUtterance
from fedasr.planning.sources import Inventory
from fedasr.skips import total
from tests.speech import PITCHES, voice, write_table, write_workbook

RATE = 16_000
CLIPS = [
    SimpleNamespace(
        speaker=str(101 + n),
        gender=gender,
        text=f"RED {word}",
        samples=(voice(n, PITCHES[gender], 0.6 + n / 50) * 2**15).astype(np.int16),
    )
    for n, (gender, word) in enumerate(zip([*PITCHES] * 4, "ABCDEFGH", strict=True))
]
TALK = np.concatenate([clip.samples for clip in CLIPS])
STARTS = np.cumsum([0, *(len(clip.samples) for clip in CLIPS)]) / RATE
TIMED = list(zip(CLIPS, STARTS.tolist(), np.diff(STARTS).tolist(), strict=False))


def saved(folder, clip, suffix="wav", name=None):
    folder.mkdir(parents=True, exist_ok=True)
    soundfile.write(path := folder / f"{name or clip.speaker}.{suffix}", clip.samples, RATE)
    return path


def call(folder):
    """Everyone in turn on the second channel, and someone else on the first."""
    soundfile.write(path := folder / "call.wav", np.stack([TALK[::-1], TALK], 1), RATE)
    return path


def lines(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{text}\n" for text in texts))
    return path


def rows(folder, path="path", text="text", speaker="speaker"):
    return [
        {path: saved(folder, c).name, text: c.text, speaker: c.speaker, "gender": c.gender}
        for c in CLIPS
    ]


def csv(folder):
    return write_table(folder / "m.csv", rows(folder))


def xlsx(folder):
    table = rows(folder)
    return write_workbook(folder / "m.xlsx", [list(table[0]), *(list(r.values()) for r in table)])


def json_list(folder):
    return lines(folder / "m.json", [json.dumps(rows(folder, "audio", "sentence"), indent=1)])


def nemo(folder):
    soundfile.write(folder / "talk.flac", TALK, RATE)
    entries = [
        {"audio_filepath": "talk.flac", "offset": start, "duration": seconds, "text": c.text}
        | {"speaker": int(c.speaker), "gender": c.gender}
        for c, start, seconds in TIMED
    ]
    del entries[0]["offset"]
    return lines(folder / "m.json", map(json.dumps, entries))


def slices_of_a_channel(folder):
    table = [
        {"path": call(folder), "start": start, "end": start + seconds, "channel": "B"}
        | {"text": c.text, "speaker": c.speaker, "gender": c.gender}
        for c, start, seconds in TIMED
    ]
    return write_table(folder / "m.csv", table)


def clips_with_their_old_times(folder):
    times = ({"offset": start, "duration": seconds - 0.004} for _, start, seconds in TIMED)
    return write_table(folder / "m.csv", [a | b for a, b in zip(rows(folder), times, strict=True)])


def hub_table(folder, clips=CLIPS):
    """With the audio inside, gender as a class's number, and a path that leads nowhere."""
    features = {
        "path": datasets.Value("string"),
        "audio": datasets.Audio(),
        "sentence": datasets.Value("string"),
        "speaker_id": datasets.Value("int64"),
        "gender": datasets.ClassLabel(names=list(PITCHES)),
    }
    table = [
        {
            "path": "/gone.flac",
            "audio": {"bytes": saved(folder / "scratch", c, "flac").read_bytes(), "path": "a.flac"},
            "sentence": c.text,
            "speaker_id": int(c.speaker),
            "gender": list(PITCHES).index(c.gender),
        }
        for c in clips
    ]
    shutil.rmtree(folder / "scratch")
    return pa.Table.from_pylist(table, datasets.Features(features).arrow_schema)


def parquet(folder):
    pq.write_table(hub_table(folder), folder / "m.parquet", row_group_size=3)
    return folder / "m.parquet"


def parquet_of_samples(folder):
    audio = ({"audio": {"array": c.samples / 2**15, "sampling_rate": RATE}} for c in CLIPS)
    table = [row | held for row, held in zip(rows(folder), audio, strict=True)]
    pq.write_table(pa.Table.from_pylist(table), folder / "m.parquet")
    return folder / "m.parquet"


def hub_repository(folder):
    (folder / "data").mkdir()
    for split, clips in {"train": CLIPS[:5], "test": CLIPS[5:]}.items():
        pq.write_table(hub_table(folder, clips), folder / f"data/{split}-00000-of-00001.parquet")
    return f"hf:{folder}"


def saved_to_disk(folder):
    dataset = datasets.Dataset(hub_table(folder))
    halves = {"a": dataset.select([6, 4, 2, 0]), "b": dataset.select([1, 3, 5, 7])}
    # Without decoding, saving needs no audio library.
    plain = datasets.DatasetDict(halves).cast_column("audio", datasets.Audio(decode=False))
    plain.save_to_disk(folder / "saved", num_shards={"a": 2, "b": 1})
    return f"hf:{folder / 'saved'}"


def audiofolder(folder):
    table = rows(folder / "train", "file_name", "transcription", "speaker_id")
    write_table(folder / "train" / "metadata.csv", table)
    return f"hf:{folder}"


def librispeech(folder):
    for c in CLIPS:
        chapter = folder / "dev-clean" / c.speaker / "7"
        saved(chapter, c, "flac", f"{c.speaker}-7-0000")
        lines(chapter / f"{c.speaker}-7.trans.txt", [f"{c.speaker}-7-0000 {c.text}"])
    readers = (f"{c.speaker} | {c.gender[0].upper()} | dev-clean | 8.0 | |A|B" for c in CLIPS)
    lines(folder / "SPEAKERS.TXT", [";ID |SEX| SUBSET |MINUTES| NAME", *readers])
    return f"librispeech:{folder / 'dev-clean'}"


def cuts(folder):
    recording = lhotse.Recording.from_file(call(folder))
    return [
        lhotse.MonoCut(
            c.speaker, start / 2, start / 2 + seconds, 1, recording=recording,
            supervisions=[
                lhotse.SupervisionSegment(
                    c.speaker, "call", start / 2, seconds, 1, c.text, None, c.speaker, c.gender[0]
                )
            ],
        )
        for c, start, seconds in TIMED
    ]  # fmt: skip


def lhotse_cuts(folder):
    first, *others = cuts(folder)
    lhotse.CutSet([first.pad(9.0), *others]).to_file(folder / "cuts.jsonl.gz")
    return f"lhotse:{folder / 'cuts.jsonl.gz'}"


def kaldi(folder, sources):
    lines(folder / "data/wav.scp", sources)
    lines(folder / "data/text", (f"u{c.speaker} {c.text}" for c in CLIPS))
    lines(folder / "data/utt2spk", (f"u{c.speaker} {c.speaker}" for c in CLIPS))
    lines(folder / "data/spk2gender", (f"{c.speaker} {c.gender[0]}" for c in CLIPS))
    return f"kaldi:{folder / 'data'}"


def kaldi_pipes(folder):
    files = ((c.speaker, saved(folder, c, "flac").name) for c in CLIPS)
    return kaldi(folder, [f"u{speaker} flac -c -d -s {name} |" for speaker, name in files])


def kaldi_segments(folder):
    segments = (f"u{c.speaker} call {start} {start + seconds}" for c, start, seconds in TIMED)
    lines(folder / "data/segments", segments)
    return kaldi(folder, [f"call sph2pipe -f wav -p -c 2 {call(folder)} |"])


def kaldi_archive(folder):
    archive, sources = b"", []
    for c in CLIPS:
        archive += f"u{c.speaker} ".encode()
        sources.append(f"u{c.speaker} all.ark:{len(archive)}")
        archive += saved(folder, c, name="scratch").read_bytes()
    (folder / "all.ark").write_bytes(archive)
    return kaldi(folder, sources)


def common_voice_table(folder):
    table = rows(folder / "clips", "path", "sentence", "client_id")
    return lines(folder / "validated.tsv", map("\t".join, [table[0], *(r.values() for r in table)]))


def common_voice(folder):
    return f"commonvoice:{common_voice_table(folder).parent}"


FORMATS = [
    *(xlsx, json_list, nemo, slices_of_a_channel, clips_with_their_old_times, parquet),
    *(parquet_of_samples, hub_repository, saved_to_disk, audiofolder, librispeech, lhotse_cuts),
    *(kaldi_pipes, kaldi_segments, kaldi_archive, common_voice_table, common_voice),
]


@pytest.fixture(autouse=True)
def _own_datasets_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))


def test_the_same_eight_recordings_give_the_same_audit_in_every_format(
    options, tmp_path, no_figures
):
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
    assert list(received.corpus.utterances) == list(corpus.utterances)
    assert len({summary.recording for summary in received.measured.values()}) == 8


def test_a_datasets_splits_can_be_chosen(tmp_path):
    spec = hub_repository(tmp_path)
    assert [u.attributes["split"] for u in read_corpus(f"{spec}:split=test").utterances] == [
        "test"
    ] * 3
    with pytest.raises(InputError, match=r"no split 'dev'. It has: train, test"):
        read_corpus(f"{spec}:split=dev")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A dataset on the Hub, with a shard of a gigabyte for each split."""
    hub_repository(tmp_path)
    names = {split: f"data/{split}-00000-of-00001.parquet" for split in ("train", "test")}
    hub = SimpleNamespace(asked=[], fetched=[], free=3e9, is_online=True, cache=tmp_path / "hub")
    from_folder = datasets.load_dataset_builder

    def builder(name, config, **options):
        if name != "lab/set":
            return from_folder(name, config, **options)
        if not hub.is_online:
            raise ConnectionError("Couldn't reach the Hub")
        hub.asked.append((config, options))
        files = {split: [f"hf://datasets/lab/set@abc/{file}"] for split, file in names.items()}
        return SimpleNamespace(config=SimpleNamespace(data_files=files))

    def download(id_, name, revision, repo_type):
        hub.fetched.append((name.partition("-")[0], revision))
        return tmp_path / name

    info = SimpleNamespace(
        siblings=[SimpleNamespace(rfilename=n, size=1e9) for n in names.values()]
    )
    monkeypatch.setattr(datasets, "load_dataset_builder", builder)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.HfApi, "dataset_info", lambda *_, **__: info)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(hub.cache))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=hub.free))
    return hub


def test_of_an_id_only_the_chosen_split_and_revision_are_fetched(hub):
    spec = absolute_spec("HF:lab/set:config=de,split=test,revision=v2")
    assert len(read_corpus(spec).utterances) == 3
    assert (hub.asked, hub.fetched) == ([("de", {"revision": "v2"})], [("data/test", "abc")])


def test_a_missing_column_is_found_in_the_first_shard(hub):
    with pytest.raises(InputError, match="no column reader"):
        read_corpus("hf:lab/set", ["speaker=reader"])
    assert len(hub.fetched) == 1


def test_a_dataset_that_the_disk_cannot_hold_is_not_begun(hub):
    hub.free = 1.5e9
    with pytest.raises(InputError, match=r"takes 2\.0 GB more, .* has 1\.5 GB free"):
        read_corpus("hf:lab/set")
    assert hub.fetched == []


def test_a_dataset_that_was_read_once_is_read_offline(hub):
    online = list(read_corpus("hf:lab/set:split=test").utterances)
    hub.is_online = False
    assert list(read_corpus("hf:lab/set:split=test").utterances) == online


def test_a_dataset_that_another_program_cached_is_read_offline(hub, tmp_path):
    hub.is_online, repository = False, hub.cache / "datasets--lab--set"
    shutil.copytree(tmp_path / "data", repository / "snapshots" / ("a" * 40) / "data")
    lines(repository / "refs/main", []).write_text("a" * 40)
    corpus = read_corpus("hf:lab/set")
    assert (len(corpus.utterances), "could not be asked" in corpus.notes[0]) == (8, True)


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


def test_a_cell_that_python_cannot_hold_is_empty(tmp_path):
    when = pa.array([2**62] + [0] * 7, pa.timestamp("ms"))
    table = pa.Table.from_pylist(rows(tmp_path)).append_column("when", when)
    pq.write_table(table, path := tmp_path / "m.parquet")
    assert ["when" in u.attributes for u in read_corpus(str(path)).utterances] == [False] + [
        True
    ] * 7


@pytest.mark.parametrize(
    ("count", "length", "options"),
    [
        (20_000, 10**6, {"dictionary_pagesize_limit": 2**21}),
        (1, 4 * 10**7, {"use_dictionary": False}),
        (2 * 10**6, 1, {}),
        (40, 10**6, {"use_dictionary": False, "column_encoding": {"text": "DELTA_BYTE_ARRAY"}}),
    ],
    ids=["repeated", "compressed", "many rows", "prefixes"],
)
def test_a_small_table_that_unpacks_to_a_huge_one_is_refused(tmp_path, count, length, options):
    def column(text):
        return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), [text])

    table = pa.table({"path": column("a"), "text": column("a" * length), "speaker": column("s")})
    path = tmp_path / "m.parquet"
    options = options | {"store_schema": False, "write_statistics": False}
    pq.write_table(table, path, compression="zstd", **options)
    with pytest.raises(InputError, match="over the limit of 32 MiB"):
        read_corpus(str(path))


def test_small_cuts_that_unpack_to_huge_ones_are_refused(tmp_path):
    (path := tmp_path / "cuts.jsonl.gz").write_bytes(gzip.compress(b" " * 2**20) * 64)
    with pytest.raises(InputError, match="over the limit of 32 MiB"):
        read_corpus(f"lhotse:{path}")
