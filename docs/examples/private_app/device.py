"""A device: node N is the manifest's N-th speaker."""

import csv
from collections.abc import Callable
from pathlib import Path

import numpy as np
import soundfile
import torch
from flwr.app import Context, Message
from flwr.client import Client, NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from recipe import SAMPLE_RATE, Recipe, train
from torchaudio.functional import resample

import fedasr


class Device(NumPyClient):
    def __init__(self, context: Context) -> None:
        self.recipe = Recipe.read(context.run_config)
        self.manifest = Path(str(context.run_config["manifest"]))
        with self.manifest.open(encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file))
        speakers = list(dict.fromkeys(row["speaker"] for row in rows))
        own = speakers[int(context.node_config["partition-id"])]
        self.rows = [row for row in rows if row["speaker"] == own]

    def fit(self, parameters: list[np.ndarray], config: dict) -> tuple[list[np.ndarray], int, dict]:
        first, speech = (config["round"] - 1) * self.recipe.steps, []
        for turn in range(first, first + self.recipe.steps):
            row = self.rows[turn % len(self.rows)]
            samples, rate = soundfile.read(self.manifest.parent / row["path"], dtype="float32")
            samples = resample(torch.from_numpy(samples), rate, SAMPLE_RATE).numpy()
            speech.append((samples, row["text"]))
        # No metrics: the guarantee covers only the update.
        return train(self.recipe, parameters, speech), 1, {}


def client_fn(context: Context) -> Client:
    return Device(context).to_client()


def defense(message: Message, context: Context, call_next: Callable[..., Message]) -> Message:
    mod = fedasr.defense_mod(Recipe.read(context.run_config).mod_spec, sends="differences")
    return mod(message, context, call_next)


# The defense comes last, so that it has the update before SecAgg+ masks it.
app = ClientApp(client_fn=client_fn, mods=[secaggplus_mod, defense])
