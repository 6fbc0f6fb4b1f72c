"""The yardsticks, with none of our shortcuts: a plain script, and stock Flower."""

import time
from copy import deepcopy
from typing import Any, cast

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from fedasr.corpora.audio import read_audio
from fedasr.hardware.machine import Hardware, detect_hardware
from fedasr.models.families import open_model
from fedasr.models.huggingface import HuggingFaceModel
from fedasr.models.model import Example
from fedasr.models.weights import on_device
from fedasr.options.audit import AuditConfig
from fedasr.options.studies import from_run_config
from fedasr.planning.sources import Source
from server.federation.runtime import Status


def load(config: AuditConfig, stock: bool) -> tuple[Any, list[Example]]:
    model = open_model(config.model, config.language)
    assert isinstance(model, HuggingFaceModel)
    network = model.load(config.seed, stock=stock)
    utterances = Source().corpus(config.corpus, ()).utterances
    examples = [model.example(read_audio(u).at_rate(model.sample_rate), u.text) for u in utterances]
    return network.train(), examples


def bare_pass(network: Any, example: Example, hardware: Hardware) -> None:
    with hardware.kernels(network):
        with hardware.autocast():
            loss = network(**on_device(example, hardware.device)).loss
        loss.backward()
    network.zero_grad()
    loss.item()


def plain_step(network: Any, example: Example, lr: float) -> None:
    optimizer = torch.optim.AdamW(network.parameters(), lr, weight_decay=0)
    network(**on_device(example, network.device)).loss.backward()
    optimizer.step()


def plain_update(network: Any, example: Example, lr: float) -> list[float]:
    """A deep copy, stock AdamW and the paper's statistics, in float32."""
    copy = deepcopy(network)
    plain_step(copy, example, lr)
    tensors = (parameter.detach() for parameter in copy.parameters())
    return [float(s) for t in tensors for s in (t.mean(), t.std(), t.min(), t.max())]


COMPONENTS = {
    "serverapp": "experiments.bench.stock:server",
    "clientapp": "experiments.bench.stock:client",
}

# Flower finds an app only by an assignment of its own.
server = ServerApp()
client = ClientApp()


@server.main()
def main(grid: Grid, context: Context) -> None:
    config = cast(AuditConfig, from_run_config(context.run_config))
    arrays = ArrayRecord(open_model(config.model, config.language).load(config.seed).state_dict())
    speakers = len(load(config, stock=True)[1])
    # One client first, to start the actor. The other contenders' first update is not timed either.
    for done, count in ((1, 1), (speakers + 1, speakers)):
        strategy = FedAvg(1e-9, 0, count, min_available_nodes=speakers)
        if not strategy.start(grid, arrays, num_rounds=1).arrays:
            raise RuntimeError("Every client failed.")
        Status(done=done, due=speakers + 1).publish()
    time.sleep(0.2)
    Status(state="done").publish()


@client.train()
def train(message: Message, context: Context) -> Message:
    config = cast(AuditConfig, from_run_config(context.run_config))
    network, examples = load(config, stock=True)
    network.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    network.to(detect_hardware("fp32", config.device).device)
    example = examples[int(context.node_config["partition-id"])]
    plain_step(network, example, config.local_training.lr)
    content = RecordDict({"arrays": ArrayRecord(network.state_dict())})
    content["metrics"] = MetricRecord({"num-examples": 1})
    return Message(content, reply_to=message)
