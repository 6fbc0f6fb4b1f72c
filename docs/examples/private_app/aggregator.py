"""The server: it sees only each round's mean, and steps toward it."""

from pathlib import Path

from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from recipe import RECIPE, trained
from safetensors.torch import save_file

import fedasr

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    rounds, out = int(config["rounds"]), Path(str(config["out"]))
    strategy = fedasr.RoundRobinFedAvg(int(config["per-round"]), rounds, RECIPE.server_rate)
    if config["capture"]:
        strategy = fedasr.PassiveAdversary(strategy, out=str(config["capture"]))

    def save(server_round: int, arrays: ArrayRecord) -> None:
        out.mkdir(parents=True, exist_ok=True)
        save_file(arrays.to_torch_state_dict(), out / f"round-{server_round}.safetensors")

    if RECIPE.is_summed:
        strategy = fedasr.SecureAggregation(strategy, RECIPE.spec)
    strategy.start(grid, ArrayRecord(trained()), num_rounds=rounds, evaluate_fn=save)
