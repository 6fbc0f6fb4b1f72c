"""Synthetic voices that differ in gender and accent, generated at first use.

They show the audit at work. What it finds in them says nothing about people.
"""

import ctypes
import io
import random
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path

import espeakng_loader
import numpy as np
import soundfile

from fedasr.corpora.utterances import Corpus, Utterance
from fedasr.errors import AuditError
from fedasr.storage.files import cache_dir, write_private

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
# Each start is joined to each end, so that no sentence is said twice. Their lengths differ far more
# than the voices' paces do, so that a clip's length does not give its speaker away.
_STARTS = (
    *("Call me", "Pay the rent", "Send the parcel", "Book a table for dinner", "Collect the keys"),
    *("Move the weekly meeting", "Ring my sister and her son", "Cancel the order for roses"),
)
_ENDS = (
    *("now.", "before lunch.", "on Friday morning.", "when you get home."),
    *("early next month if you can.", "as soon as the rain stops."),
)
# From espeak-ng's speak_lib.h.
_SYNCHRONOUS, _RATE, _PITCH, _BY_CHARACTER, _UTF8 = 2, 1, 3, 1, 1


def read_demo(in_pairs: bool) -> Corpus:
    """48 voices with a sentence each, or 24 with two sentences that are dealt out at random."""
    if not in_pairs:
        return _speak("demo-1", [[_SENTENCES[n // 4 % len(_SENTENCES)]] for n in range(48)])
    sentences = [" ".join(parts) for parts in product(_STARTS, _ENDS)]
    random.Random(1).shuffle(sentences)
    return _speak("demo-pairs-2", [sentences[number::24] for number in range(24)])


def demo_manifest(corpus: Corpus) -> Path:
    """The same voices, for programs that read a manifest."""
    return corpus.utterances[0].path.with_name("manifest.csv")


def _speak(name: str, scripts: Sequence[Sequence[str]]) -> Corpus:
    """A voice for each script. Genders and accents take turns."""
    folder, speak, utterances = cache_dir() / name, None, []
    groups, manifest = list(product(_VARIANTS, _ACCENTS)), "path,text,speaker,gender,accent\n"
    for number, script in enumerate(scripts):
        speaker, (gender, accent) = f"synthetic-{number:02}", groups[number % len(groups)]
        draw = random.Random(number)
        voice = f"{_ACCENTS[accent]}+{draw.choice(_VARIANTS[gender])}"
        pace, pitch = draw.randint(140, 180), draw.randint(35, 65)
        for take, text in enumerate(script):
            path = folder / (f"{speaker}-{take}.wav" if take else f"{speaker}.wav")
            if not path.is_file():
                speak = speak or _start_espeak()
                write_private(path, speak(text, voice, pace, pitch))
            utterances.append(Utterance(path, text, speaker, {"gender": gender, "accent": accent}))
            manifest += f"{path.name},{text},{speaker},{gender},{accent}\n"
    if not (folder / "manifest.csv").is_file():
        write_private(folder / "manifest.csv", manifest)
    return Corpus.of(utterances, [], synthetic=True)


def _start_espeak() -> Callable[[str, str, int, int], bytes]:
    """Returns a function that speaks a text into a WAV file. A pitch runs from 0 to 100."""
    espeak, data = ctypes.CDLL(espeakng_loader.get_library_path()), espeakng_loader.get_data_path()
    sample_rate, heard = espeak.espeak_Initialize(_SYNCHRONOUS, 0, data.encode(), 0), bytearray()

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
    def receive(samples: int, count: int, _events: int) -> int:
        heard.extend(ctypes.string_at(samples, 2 * count) if count > 0 else b"")
        return 0

    def speak(text: str, voice: str, words_per_minute: int, pitch: int) -> bytes:
        if espeak.espeak_SetVoiceByName(voice.encode()):
            raise AuditError(f"espeak-ng has no voice {voice!r}.")
        espeak.espeak_SetSynthCallback(receive)
        espeak.espeak_SetParameter(_RATE, words_per_minute, 0)
        espeak.espeak_SetParameter(_PITCH, pitch, 0)
        # A voice's breath is noise, which is otherwise seeded from the clock.
        espeak.espeak_ng_SetRandSeed(ctypes.c_long(1))
        heard.clear()
        size = ctypes.c_size_t(len(text.encode()) + 1)
        espeak.espeak_Synth(text.encode(), size, 0, _BY_CHARACTER, 0, _UTF8, None, None)
        samples = np.frombuffer(bytes(heard), np.int16)
        soundfile.write(wav := io.BytesIO(), samples, sample_rate, format="WAV")
        return wav.getvalue()

    return speak
