"""A plain client: node N is the manifest's N-th speaker. It knows nothing of fedasr."""

import csv
from pathlib import Path

import soundfile
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from task import SAMPLE_RATE, save, train
from torchaudio.functional import resample

app = ClientApp()


@app.train()
def train_on_own_speech(message: Message, context: Context) -> Message:
    manifest = Path(str(context.run_config["manifest"]))
    with manifest.open(encoding="utf-8", newline="") as file:
        speakers = {row["speaker"]: row for row in csv.DictReader(file)}
    row = list(speakers.values())[int(context.node_config["partition-id"])]
    samples, rate = soundfile.read(manifest.parent / row["path"], dtype="float32")
    speech = [(resample(torch.from_numpy(samples), rate, SAMPLE_RATE).numpy(), row["text"])]

    weights = train(message.content.array_records["arrays"].to_torch_state_dict(), speech)
    if context.run_config["save-updates"]:
        save(weights, Path(str(context.run_config["out"]), f"{row['speaker']}.safetensors"))
    content = RecordDict({"arrays": ArrayRecord(weights)})
    content["metrics"] = MetricRecord({"num-examples": len(speech)})
    content["about"] = ConfigRecord({"speaker": row["speaker"]})
    return Message(content, reply_to=message)
