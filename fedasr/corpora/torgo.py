"""TORGO (Rudzicz, Namasivayam and Wolff, 2012): speakers with dysarthria, and controls.

The layout is `<speaker>/Session<N>/{wav_arrayMic,wav_headMic,prompts}/NNNN.*`, at any depth.
Kaggle's copy has files such as `F01_Session1_0006.wav`, and needs the prompts in a `torgo.csv`.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from fedasr.corpora.table_files import read_table
from fedasr.corpora.utterances import Corpus, Utterance, audio_files
from fedasr.corpora.values import tidy
from fedasr.errors import InputError, Skipped

_SPEAKER = re.compile(r"([FM])(C?)\d\d")
# Both record the same utterance. The array comes first, as some sessions lack the head microphone.
_MICROPHONES = {"wav_arraymic": "array", "wav_headmic": "head"}
_NOT_SPOKEN = re.compile(r"\x1b[\[O][0-9;]*[A-Za-z~]|\[[^\]]*\]")
_WAV_HEADER_BYTES = 44
# Both give the speaker, the session and the number.
_FLAT = re.compile(r"([fm]c?\d\d)_(session[\d_]+)_(\d+)")
_OFFICIAL = re.compile(r"([fm]c?\d\d)\W(session[\d_]+)\W\w+\W(\d+)")

_Take = tuple[Path, str, str | None, dict[str, str]]
"""A recording, its speaker, its prompt, and further attributes."""


def read_torgo(root: Path) -> Corpus:
    files = list(audio_files(root))
    takes = [*_official(files), *_flat(root, files)]
    utterances, skipped = [], []
    for path, name, prompt, more in takes:
        if not (speaker := _SPEAKER.fullmatch(name.upper())):
            skipped.append(Skipped(str(path), "not in a TORGO speaker's folder"))
        elif prompt is None:
            skipped.append(Skipped(str(path), "it has no prompt"))
        elif not (text := _transcript(prompt)):
            skipped.append(Skipped(str(path), "its prompt is not a transcript"))
        else:
            attributes = {
                "gender": "female" if speaker[1] == "F" else "male",
                "dysarthria": "control" if speaker[2] else "dysarthric",
            }
            utterances.append(Utterance(path, text, speaker[0], attributes | more))
    return Corpus(utterances, skipped)


def _official(files: Sequence[Path]) -> Iterator[_Take]:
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


def _flat(root: Path, files: Sequence[Path]) -> Iterator[_Take]:
    named = {path: found for path in files if (found := _FLAT.fullmatch(path.stem.lower()))}
    if not named:
        return
    if not (table := next(iter(sorted(root.rglob("torgo.csv"))), None)):
        raise InputError(
            f"{root} has Kaggle's copy of TORGO, which holds no prompts. Put a torgo.csv there "
            "with the columns audio, as in /F01/Session1/wav_arrayMic/0006.wav, and text."
        )
    prompts = {}
    for row in read_table(table, ["path", "text"]):
        if found := _OFFICIAL.search(row.cells["path"].lower()):
            prompts[found.groups()] = row.cells["text"]
    for path, found in named.items():
        yield path, found[1], prompts.get(found.groups()), {}


def _transcript(prompt: str) -> str:
    """Empty for an instruction, a picture to describe, or a take that was marked as spoiled."""
    text = tidy(_NOT_SPOKEN.sub("", prompt))
    return "" if text.lower() == "xxx" or text.lower().endswith(".jpg") else text
