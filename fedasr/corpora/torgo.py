"""TORGO (Rudzicz, Namasivayam and Wolff, 2012): speakers with dysarthria, and controls.

The layout is `<speaker>/Session<N>/{wav_arrayMic,wav_headMic,prompts}/NNNN.*`, at any depth.
"""

import re
from collections import defaultdict
from pathlib import Path

from fedasr.corpora.utterances import Corpus, Utterance, audio_files
from fedasr.corpora.values import tidy
from fedasr.errors import Skipped

_SPEAKER = re.compile(r"([FM])(C?)\d\d")
# Both record the same utterance. The array comes first, as some sessions lack the head microphone.
_MICROPHONES = {"wav_arraymic": "array", "wav_headmic": "head"}
_NOT_SPOKEN = re.compile(r"\x1b[\[O][0-9;]*[A-Za-z~]|\[[^\]]*\]")
_WAV_HEADER_BYTES = 44


def read_torgo(root: Path) -> Corpus:
    takes = defaultdict(list)
    for path in audio_files(root):
        if path.parent.name.lower() in _MICROPHONES:
            takes[path.parent.parent, path.stem].append(path)

    utterances, skipped = [], []
    for (session, number), paths in takes.items():
        path = next((p for p in paths if p.stat().st_size > _WAV_HEADER_BYTES), paths[0])
        prompt = session / "prompts" / f"{number}.txt"
        if not (speaker := _SPEAKER.fullmatch(session.parent.name.upper())):
            skipped.append(Skipped(str(path), "not in a TORGO speaker's folder"))
        elif not prompt.is_file():
            skipped.append(Skipped(str(path), "it has no prompt"))
        elif not (text := _transcript(prompt)):
            skipped.append(Skipped(str(path), "its prompt is not a transcript"))
        else:
            attributes = {
                "gender": "female" if speaker[1] == "F" else "male",
                "dysarthria": "control" if speaker[2] else "dysarthric",
                "microphone": _MICROPHONES[path.parent.name.lower()],
            }
            utterances.append(Utterance(path, text, speaker[0], attributes))
    return Corpus(utterances, skipped)


def _transcript(prompt: Path) -> str:
    """Empty for an instruction, a picture to describe, or a take that was marked as spoiled."""
    text = tidy(_NOT_SPOKEN.sub("", prompt.read_text(encoding="utf-8", errors="replace")))
    return "" if text.lower() == "xxx" or text.lower().endswith(".jpg") else text
