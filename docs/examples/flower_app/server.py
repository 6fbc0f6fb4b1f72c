"""A stock FedAvg server. Only the lines under `if config["audit"]` know of fedasr."""

from pathlib import Path

from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg, Strategy
from task import MODEL, load_model, save

import fedasr

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config, out = context.run_config, Path(str(context.run_config["out"]))
    speakers = int(config["speakers"])
    strategy: Strategy = FedAvg(
        fraction_evaluate=0, min_train_nodes=speakers, min_available_nodes=speakers
    )
    if config["audit"]:
        strategy = fedasr.PassiveAdversary(
            strategy,
            model=MODEL,
            out=out / "capture",
            identify=lambda reply: reply.content["about"]["speaker"],
            attack_file=str(config["attack-file"]) or None,
        )
    weights = load_model().state_dict()
    save(weights, out / "initial.safetensors")
    result = strategy.start(grid, ArrayRecord(weights), num_rounds=int(config["rounds"]))
    save(result.arrays.to_torch_state_dict(), out / "final.safetensors")
