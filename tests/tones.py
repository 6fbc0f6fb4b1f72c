"""A language in which each word is a tone, and a recognizer that a little training improves."""

import numpy as np
import soundfile
import torch

import fedasr
from tests.speech import write_table

WORDS = ("red", "green", "blue", "gray", "pink", "gold", "tan", "teal")
_SAMPLES, _HERTZ = 1600, 400 * np.arange(1, len(WORDS) + 1)
_WAVES = np.sin(2 * np.pi * _HERTZ[:, None] * np.arange(_SAMPLES) / 16_000).astype(np.float32)


class Recognizer(fedasr.Model):
    """It hears well, but its biases favor half of the words."""

    def build(self):
        layers = [torch.nn.Linear(8, 8) for _ in range(3)]
        for layer in layers:
            torch.nn.init.eye_(layer.weight)
            torch.nn.init.zeros_(layer.bias)
        layers[-1].bias.data[:4] = 4
        return torch.nn.Sequential(*layers)

    def encode(self, text):
        return [WORDS.index(word) for word in text.split()]

    def decode(self, labels):
        return " ".join(WORDS[label] for label in labels)

    def inputs(self, samples):
        return {"tones": torch.from_numpy(samples.reshape(-1, _SAMPLES) @ _WAVES.T / 100)[None]}

    def loss(self, network, example):
        return torch.nn.functional.cross_entropy(network(example["tones"][0]), example["labels"][0])

    def transcribe(self, network, recordings):
        scores = (network(self.inputs(samples)["tones"][0]) for samples in recordings)
        return [self.decode(each.argmax(1).tolist()) for each in scores]


def write_corpus(folder, speakers=20, utterances=3, seed=0):
    rng, rows = np.random.default_rng(seed), []
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(speakers * utterances):
        said, path = rng.integers(len(WORDS), size=8), folder / f"{number}.wav"
        samples = 0.25 * _WAVES[said].flatten() + rng.normal(0, 0.2, len(said) * _SAMPLES)
        soundfile.write(path, samples.clip(-1, 1), 16_000)
        text, speaker = " ".join(WORDS[word] for word in said), number % speakers
        gender = ("female", "male")[speaker % 2]
        rows.append({"path": path, "text": text, "speaker": f"{seed}-{speaker}", "gender": gender})
    return write_table(folder / "manifest.csv", rows)
