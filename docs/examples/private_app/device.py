"""A device. The nodes are dealt the manifest's speakers in turn."""

import csv
from pathlib import Path

import numpy as np
import soundfile
import torch
from flwr.app import ArrayRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from recipe import RECIPE, SAMPLE_RATE, train, trained
from torchaudio.functional import resample

import fedasr

mod = fedasr.secure_mod if RECIPE.is_summed else fedasr.defense_mod
app = mod(RECIPE.spec, reply_after=RECIPE.reply_after).wrap(ClientApp())


@app.train()
def train_on_own_speech(message: Message, context: Context) -> Message:
    server_round = int(message.content["config"]["server-round"])
    train(message.content["arrays"].to_torch_state_dict(), own_speech(context, server_round))
    return Message(RecordDict({"arrays": ArrayRecord(trained())}), reply_to=message)


def own_speech(context: Context, server_round: int) -> list[tuple[np.ndarray, str]]:
    """A real device would read its own recordings here."""
    manifest = Path(str(context.run_config["manifest"]))
    with manifest.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    speakers = list(dict.fromkeys(row["speaker"] for row in rows))
    own = speakers[int(context.node_config["partition-id"]) % len(speakers)]
    rows, speech = [row for row in rows if row["speaker"] == own], []
    for turn in range((server_round - 1) * RECIPE.steps, server_round * RECIPE.steps):
        row = rows[turn % len(rows)]
        samples, rate = soundfile.read(manifest.parent / row["path"], always_2d=True)
        mono = torch.from_numpy(samples).mean(dim=1).float()
        speech.append((resample(mono, rate, SAMPLE_RATE).numpy(), row["text"]))
    return speech
