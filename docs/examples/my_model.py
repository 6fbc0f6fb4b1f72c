"""A recognizer in plain PyTorch, made auditable: --model my_model:TinyConformer"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torchaudio
from torch import nn

import fedasr

BLANK, LETTERS, MELS = 0, "_ 'abcdefghijklmnopqrstuvwxyz", 40


class Network(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(MELS, width, 3, stride=2), nn.GELU())
        self.encoder = torchaudio.models.Conformer(width, 2, 2 * width, 2, 7, dropout=0.1)
        self.head = nn.Linear(width, len(LETTERS))

    def forward(self, mels: torch.Tensor) -> torch.Tensor:
        """From (1, mel, time) to log probabilities, (frame, letter)."""
        frames = self.front(mels).transpose(1, 2)
        frames, _ = self.encoder(frames, torch.tensor([frames.shape[1]], device=mels.device))
        return self.head(frames)[0].float().log_softmax(-1)


class TinyConformer(fedasr.Model):
    def __init__(self) -> None:
        self.spectrogram = torchaudio.transforms.MelSpectrogram(n_mels=MELS, hop_length=160)

    def build(self) -> nn.Module:
        """These weights are random. Yours come from `network.load_state_dict(...)`."""
        return Network()

    def encode(self, text: str) -> list[int]:
        return [LETTERS.index(letter) for letter in text.lower() if letter in LETTERS[1:]]

    def decode(self, labels: Sequence[int]) -> str:
        return "".join(LETTERS[label] for label in labels if label != BLANK)

    def inputs(self, samples: np.ndarray) -> dict[str, torch.Tensor]:
        return {"mels": self.spectrogram(torch.tensor(samples)[None]).add(1e-6).log()}

    def loss(self, network: Any, example: dict[str, torch.Tensor]) -> torch.Tensor:
        scores, labels = network(example["mels"]), example["labels"]
        return nn.functional.ctc_loss(scores[:, None], labels, [len(scores)], [labels.shape[1]])

    def transcribe(self, network: Any, recordings: Sequence[np.ndarray]) -> list[str]:
        device = network.head.weight.device
        heard = (network(self.inputs(samples)["mels"].to(device)) for samples in recordings)
        return [self.decode(scores.argmax(-1).unique_consecutive().tolist()) for scores in heard]
