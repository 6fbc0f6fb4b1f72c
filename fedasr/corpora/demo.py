"""Synthetic voices that differ in gender and accent, generated at first use.

They show the audit at work. What it finds in them says nothing about people.
"""

import io
import random
from itertools import product
from pathlib import Path

import soundfile

from fedasr.corpora.espeak import Synthesizer
from fedasr.corpora.records import Corpus, Utterance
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
