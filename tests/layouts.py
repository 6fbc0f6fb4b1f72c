"""The same eight recordings, written in each format that a corpus can have."""

import json
import shutil
from types import SimpleNamespace

import datasets
import lhotse
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile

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
