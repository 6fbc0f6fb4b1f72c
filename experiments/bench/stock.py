"""Stock Flower: FedAvg as it comes, a node for each speaker, and a plain client."""

import time

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from experiments.bench import plain
from fedasr.config import AuditConfig
from fedasr.models.checkpoint import Checkpoint
from fedasr.training.hardware import detect_hardware
from server.status import Status

COMPONENTS = {
    "serverapp": "experiments.bench.stock:server",
    "clientapp": "experiments.bench.stock:client",
}

# Flower finds an app only by an assignment of its own.
server = ServerApp()
client = ClientApp()


@server.main()
def main(grid: Grid, context: Context) -> None:
    config = AuditConfig.from_run_config(context.run_config)
    arrays = ArrayRecord(Checkpoint(config.model, config.language).load(config.seed).state_dict())
    speakers = len(plain.load(config, stock=True)[1])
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
    config = AuditConfig.from_run_config(context.run_config)
    network, examples = plain.load(config, stock=True)
    network.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    network.to(detect_hardware("fp32", config.device).device)
    plain.plain_step(network, examples[int(context.node_config["partition-id"])], config.recipe.lr)
    content = RecordDict({"arrays": ArrayRecord(network.state_dict())})
    content["metrics"] = MetricRecord({"num-examples": 1})
    return Message(content, reply_to=message)
