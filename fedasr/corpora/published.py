"""Research corpora, each in the layout in which it is published."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

from fedasr.corpora.table_files import read_table, read_text
from fedasr.corpora.utterances import AUDIO_SUFFIXES, Corpus, Utterance
from fedasr.corpora.values import attributes_from, tidy
from fedasr.errors import InputError, Skipped, counted

_RAVDESS_NAME = re.compile(r"0[123]-0([12])-0([1-8])-0([12])-0([12])-0([12])-(\d\d)")
_EMOTIONS = ("neutral", "calm", "happy", "sad", "angry", "fearful", "disgust", "surprised")
_STATEMENTS = {"1": "Kids are talking by the door", "2": "Dogs are sitting by the door"}
_TORGO_SPEAKER = re.compile(r"([FM])(C?)\d\d")
# Both record the same utterance. The array comes first, as some sessions lack the head microphone.
_MICROPHONES = {"wav_arraymic": "array", "wav_headmic": "head"}
_NOT_SPOKEN = re.compile(r"\x1b[\[O][0-9;]*[A-Za-z~]|\[[^\]]*\]")
# What is left of an instruction, a take that was marked as spoiled, or a picture to describe.
_NO_TRANSCRIPT = re.compile(r"|xxx|.*\.jpg", re.IGNORECASE)
_WAV_HEADER_BYTES = 44
# Both give the speaker, the session and the number.
_FLAT = re.compile(r"([fm]c?\d\d)_(session[\d_]+)_(\d+)")
_OFFICIAL = re.compile(r"([fm]c?\d\d)\W(session[\d_]+)\W\w+\W(\d+)")
_Take = tuple[Path, str, str | None, dict[str, str]]
"""A recording, its speaker, its prompt, and further attributes."""


def read_saa(root: Path) -> Corpus:
    """Reads the Speech Accent Archive (Weinberger, George Mason University), in Kaggle's layout.

    Each speaker reads one passage, and `recordings/` has one file for each.
    """
    described, columns = defaultdict(list), ["filename", "native_language", "sex", "age"]
    for _, cells in read_table(root / "speakers_all.csv", columns):
        if cells.get("file_missing?", "").lower() != "true":
            described[cells["filename"].lower()].append(_saa_attributes(cells))
    passage = tidy(read_text(root / "reading-passage.txt"))

    recordings = {path.stem.lower(): path for path in _audio_files(root)}
    utterances, skipped = [], []
    for name, path in recordings.items():
        if not (candidates := described.get(name)):
            skipped.append(Skipped(str(path), "speakers_all.csv has no row for it"))
        elif any(candidate != candidates[0] for candidate in candidates):
            skipped.append(Skipped(str(path), "speakers_all.csv gives it to different speakers"))
        elif candidates[0].get("age") == "0":
            skipped.append(Skipped(str(path), "a synthesized voice"))
        else:
            utterances.append(Utterance(path, passage, name, candidates[0]))
    absent = len(described.keys() - recordings.keys())
    note = f"No recording for {counted(absent, 'speaker')} of speakers_all.csv."
    return Corpus.of(utterances, skipped, notes=[note] if absent else [])


def _saa_attributes(cells: dict[str, str]) -> dict[str, str]:
    kept = {name: cells.get(name, "") for name in ("age", "native_language", "country")}
    attributes = attributes_from({**kept, "gender": cells["sex"]})
    if language := attributes.get("native_language"):
        attributes["accent"] = "native" if language == "english" else "non-native"
    return attributes


def read_ravdess(root: Path) -> Corpus:
    """Reads RAVDESS (Livingstone and Russo, PLoS ONE 13(5), 2018): acted emotional statements.

    A file is named modality-channel-emotion-intensity-statement-repetition-actor.
    """
    utterances: dict[str, Utterance] = {}
    skipped, left_out = [], Counter[str]()
    for path in _audio_files(root):
        if not (name := _RAVDESS_NAME.fullmatch(path.stem)):
            skipped.append(Skipped(str(path), "not a RAVDESS file name"))
            continue
        channel, emotion, intensity, statement, repetition, actor = name.groups()
        if channel == "2":
            left_out["song"] += 1
        elif path.stem in utterances:
            left_out["second copies"] += 1
        else:
            attributes = {
                "gender": "male" if int(actor) % 2 else "female",
                "emotion": _EMOTIONS[int(emotion) - 1],
                "intensity": "normal" if intensity == "1" else "strong",
                "statement": statement,
                "repetition": repetition,
            }
            text = _STATEMENTS[statement]
            utterances[path.stem] = Utterance(path, text, f"Actor_{actor}", attributes)
    notes = [f"{count} files are {what}, and not used." for what, count in left_out.items()]
    return Corpus.of(utterances.values(), skipped, notes=notes)


def read_librispeech(root: Path) -> Corpus:
    """Reads LibriSpeech (Panayotov, Chen, Povey and Khudanpur, ICASSP 2015), or a subset.

    Each `<subset>/<reader>/<chapter>/` has a recording for each line of its `.trans.txt`.
    """
    if not (chapters := sorted(root.rglob("[!.]*.trans.txt"))):
        raise InputError(f"{root} has no .trans.txt file at any depth, as LibriSpeech would.")
    recordings = {(path.parent, path.stem): path for path in _audio_files(root)}
    readers_at, utterances, notes = cache(_librispeech_readers), [], set()
    for chapter in chapters:
        tables = (folder / "SPEAKERS.TXT" for folder in chapter.parents[:4])
        table = next(filter(Path.is_file, tables), None)
        if table is None:
            notes.add("There is no SPEAKERS.TXT beside the subsets, so gender is not known.")
        for line in filter(None, map(tidy, read_text(chapter).splitlines())):
            id_, _, text = line.partition(" ")
            reader = id_.partition("-")[0]
            path = recordings.pop((chapter.parent, id_), chapter.with_name(f"{id_}.flac"))
            attributes = readers_at(table).get(reader, {}) if table else {}
            utterances.append(Utterance(path, text, reader, attributes))
    skipped = [Skipped(str(path), "it has no transcript") for path in recordings.values()]
    return Corpus.of(utterances, skipped, notes=sorted(notes))


def _librispeech_readers(table: Path) -> dict[str, Mapping[str, str]]:
    """Its lines read ID | SEX | SUBSET | MINUTES | NAME, and a name may hold a bar."""
    lines = (line.split("|") for line in read_text(table).splitlines() if not line.startswith(";"))
    return {
        cells[0].strip(): attributes_from({"gender": cells[1], "subset": cells[2]})
        for cells in lines
        if len(cells) > 2
    }


def read_torgo(root: Path) -> Corpus:
    """Reads TORGO (Rudzicz, Namasivayam and Wolff, 2012): speakers with dysarthria, and controls.

    The layout is `<speaker>/Session<N>/{wav_arrayMic,wav_headMic,prompts}/NNNN.*`, at any depth.
    Kaggle's copy has files such as `F01_Session1_0006.wav`, and needs the prompts in a `torgo.csv`.
    """
    files = _audio_files(root)
    utterances, skipped = [], []
    for path, name, prompt, more in [*_torgo_takes(files), *_kaggle_takes(root, files)]:
        if not (speaker := _TORGO_SPEAKER.fullmatch(name.upper())):
            skipped.append(Skipped(str(path), "not in a TORGO speaker's folder"))
        elif prompt is None:
            skipped.append(Skipped(str(path), "it has no prompt"))
        elif _NO_TRANSCRIPT.fullmatch(text := tidy(_NOT_SPOKEN.sub("", prompt))):
            skipped.append(Skipped(str(path), "its prompt is not a transcript"))
        else:
            attributes = {
                "gender": "female" if speaker[1] == "F" else "male",
                "dysarthria": "control" if speaker[2] else "dysarthric",
            }
            utterances.append(Utterance(path, text, speaker[0], attributes | more))
    return Corpus.of(utterances, skipped)


def _torgo_takes(files: Sequence[Path]) -> Iterator[_Take]:
    takes = defaultdict(list)
    for path in files:
        if path.parent.name.lower() in _MICROPHONES:
            takes[path.parent.parent, path.stem].append(path)
    for (session, number), paths in takes.items():
        path = next((p for p in paths if p.stat().st_size > _WAV_HEADER_BYTES), paths[0])
        file = session / "prompts" / f"{number}.txt"
        prompt = file.read_text(encoding="utf-8", errors="replace") if file.is_file() else None
        microphone = _MICROPHONES[path.parent.name.lower()]
        yield path, session.parent.name, prompt, {"microphone": microphone}


def _kaggle_takes(root: Path, files: Sequence[Path]) -> Iterator[_Take]:
    named = {path: found for path in files if (found := _FLAT.fullmatch(path.stem.lower()))}
    if not named:
        return
    if not (table := min(root.rglob("torgo.csv"), default=None)):
        raise InputError(
            f"{root} has Kaggle's copy of TORGO, which holds no prompts. Put a torgo.csv there "
            "with the columns audio, as in /F01/Session1/wav_arrayMic/0006.wav, and text."
        )
    prompts = {}
    for _, cells in read_table(table, ["path", "text"]):
        if found := _OFFICIAL.search(cells["path"].lower()):
            prompts[found.groups()] = cells["text"]
    for path, found in named.items():
        yield path, found[1], prompts.get(found.groups()), {}


def _audio_files(root: Path) -> list[Path]:
    """Every recording below a folder, without the `._` companions that macOS adds to archives."""
    return sorted(path for path in root.rglob("[!.]*") if path.suffix.lower() in AUDIO_SUFFIXES)
