"""RAVDESS (Livingstone and Russo, PLoS ONE 13(5), 2018): 24 actors speak two emotional statements.

A file is named modality-channel-emotion-intensity-statement-repetition-actor.
"""

import re
from pathlib import Path

from fedasr.corpora.utterances import Corpus, Utterance, audio_files
from fedasr.errors import Skipped

_NAME = re.compile(r"0[123]-0([12])-0([1-8])-0([12])-0([12])-0([12])-(\d\d)")
_EMOTIONS = ("neutral", "calm", "happy", "sad", "angry", "fearful", "disgust", "surprised")
_STATEMENTS = {"1": "Kids are talking by the door", "2": "Dogs are sitting by the door"}


def read_ravdess(root: Path) -> Corpus:
    utterances: dict[str, Utterance] = {}
    skipped, songs, copies = [], 0, 0
    for path in audio_files(root):
        if not (name := _NAME.fullmatch(path.stem)):
            skipped.append(Skipped(str(path), "not a RAVDESS file name"))
            continue
        channel, emotion, intensity, statement, repetition, actor = name.groups()
        if channel == "2":
            songs += 1
        elif path.stem in utterances:
            copies += 1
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
    left_out = {"are song": songs, "are second copies": copies}
    notes = [f"{count} files {what}, and not used." for what, count in left_out.items() if count]
    return Corpus(list(utterances.values()), skipped, notes)
