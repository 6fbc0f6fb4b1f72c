"""The yardsticks: an update with none of our shortcuts."""

from copy import deepcopy
from typing import Any

import torch

from fedasr.audio import read_audio
from fedasr.config import AuditConfig
from fedasr.models.checkpoint import Checkpoint
from fedasr.models.family import Example
from fedasr.planning.sources import Files
from fedasr.training.hardware import Hardware


def load(config: AuditConfig, stock: bool) -> tuple[Any, list[Example]]:
    """The network, and every utterance of the corpus as an example."""
    checkpoint = Checkpoint(config.model, config.language)
    family, network = checkpoint.family, checkpoint.load(config.seed, stock=stock)
    utterances = Files().corpus(config.corpus, ()).utterances
    examples = [
        family.example(read_audio(u).at_rate(family.sample_rate), u.text) for u in utterances
    ]
    return network.train(), examples


def bare_pass(network: Any, example: Example, hardware: Hardware) -> None:
    with hardware.autocast():
        loss = network(**{k: v.to(hardware.device) for k, v in example.items()}).loss
    loss.backward()
    network.zero_grad()
    loss.item()


def plain_step(network: Any, example: Example, lr: float) -> None:
    optimizer = torch.optim.AdamW(network.parameters(), lr, weight_decay=0)
    network(**{k: v.to(network.device) for k, v in example.items()}).loss.backward()
    optimizer.step()


def plain_update(network: Any, example: Example, lr: float) -> list[float]:
    """A deep copy, stock AdamW and the paper's statistics, in float32."""
    copy = deepcopy(network)
    plain_step(copy, example, lr)
    tensors = (parameter.detach() for parameter in copy.parameters())
    return [float(s) for t in tensors for s in (t.mean(), t.std(), t.min(), t.max())]
