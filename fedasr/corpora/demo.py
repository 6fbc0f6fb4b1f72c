"""Synthetic voices that differ in gender and accent, generated at first use.

They show the audit at work. What it finds in them says nothing about people.
"""

import ctypes
import io
import random
from itertools import product
from pathlib import Path
from typing import Any

import espeakng_loader
import numpy as np
import soundfile

from fedasr.corpora.utterances import Corpus, Utterance
from fedasr.errors import AuditError
from fedasr.files import cache_dir, write_private

_FOLDER = "demo-1"
_VOICES_PER_GROUP = 12
_ACCENTS = {"american": "en-us", "scottish": "en-gb-scotland"}
_VARIANTS = {
    "female": ("f1", "f2", "f3", "f4", "f5", "Andrea", "Annie", "linda", "steph", "belinda"),
    "male": ("m1", "m2", "m3", "m4", "m5", "m6", "m7", "m8", "david", "paul"),
}
# Every group reads every sentence, so that the text gives nothing away.
_SENTENCES = (
    "Turn the heater down after dark.",
    "The first train north leaves at four.",
    "Ask my brother to water the garden.",
    "Her car is parked near the harbor.",
)


def read_demo() -> Corpus:
    folder = cache_dir() / _FOLDER
    synthesizer = None
    utterances = []
    groups = product(range(_VOICES_PER_GROUP), _VARIANTS, _ACCENTS)
    for number, (member, gender, accent) in enumerate(groups):
        speaker, text = f"synthetic-{number:02}", _SENTENCES[member % len(_SENTENCES)]
        path = folder / f"{speaker}.wav"
        if not path.is_file():
            synthesizer = synthesizer or Synthesizer()
            draw = random.Random(number)
            voice = f"{_ACCENTS[accent]}+{draw.choice(_VARIANTS[gender])}"
            samples = synthesizer.speak(text, voice, draw.randint(140, 180), draw.randint(35, 65))
            wav = io.BytesIO()
            soundfile.write(wav, samples, synthesizer.sample_rate, format="WAV")
            write_private(path, wav.getvalue())
        utterances.append(Utterance(path, text, speaker, {"gender": gender, "accent": accent}))
    if not (manifest := folder / "manifest.csv").is_file():
        rows = [
            f"{u.path.name},{u.text},{u.speaker},{','.join(u.attributes.values())}"
            for u in utterances
        ]
        write_private(manifest, "\n".join(["path,text,speaker,gender,accent", *rows, ""]))
    return Corpus(utterances, synthetic=True)


def demo_manifest() -> Path:
    """The same voices, for programs that read a manifest."""
    return read_demo().utterances[0].path.with_name("manifest.csv")


# From espeak-ng's speak_lib.h.
_SYNCHRONOUS, _RATE, _PITCH, _BY_CHARACTER, _UTF8 = 2, 1, 3, 1, 1
_CALLBACK = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.POINTER(ctypes.c_short), ctypes.c_int, ctypes.c_void_p
)


class Synthesizer:
    def __init__(self) -> None:
        self._library = ctypes.CDLL(espeakng_loader.get_library_path())
        data = espeakng_loader.get_data_path().encode()
        self.sample_rate: int = self._library.espeak_Initialize(_SYNCHRONOUS, 0, data, 0)
        self._chunks: list[np.ndarray] = []
        # The library holds only a pointer, so the callback has to be kept alive here.
        self._callback = _CALLBACK(self._receive)
        self._library.espeak_SetSynthCallback(self._callback)

    def speak(self, text: str, voice: str, words_per_minute: int, pitch: int) -> np.ndarray:
        """16-bit samples. `pitch` runs from 0 to 100."""
        if self._library.espeak_SetVoiceByName(voice.encode()):
            raise AuditError(f"espeak-ng has no voice {voice!r}.")
        self._library.espeak_SetParameter(_RATE, words_per_minute, 0)
        self._library.espeak_SetParameter(_PITCH, pitch, 0)
        self._chunks.clear()
        data = text.encode()
        size = ctypes.c_size_t(len(data) + 1)
        self._library.espeak_Synth(data, size, 0, _BY_CHARACTER, 0, _UTF8, None, None)
        return np.concatenate(self._chunks)

    def _receive(self, samples: Any, count: int, _events: Any) -> int:
        if count > 0:
            self._chunks.append(np.ctypeslib.as_array(samples, (count,)).copy())
        return 0
