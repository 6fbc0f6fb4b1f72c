"""The server: it sees only each round's mean, and steps toward it."""

import random
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from recipe import RECIPE, trained
from safetensors.torch import save_file

import fedasr

app = ServerApp()


class SteppingFedAvg(FedAvg):
    """FedAvg with a rate that falls toward zero, and devices that take equal turns."""

    def __init__(self, per_round: int, rounds: int) -> None:
        super().__init__(fraction_evaluate=0)
        self.per_round, self.rounds, self.turns = per_round, rounds, Counter[int]()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        while len(nodes := list(grid.get_node_ids())) < self.per_round:
            time.sleep(1)
        # Drawn at random, many devices would run out of budget.
        chosen = sorted(nodes, key=lambda n: (self.turns[n], random.random()))[: self.per_round]
        self.turns.update(chosen)
        self.weights, config["server-round"] = arrays.to_torch_state_dict(), server_round
        content = RecordDict({"arrays": arrays, "config": config})
        return [Message(content, node, "train") for node in chosen]

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Any:
        arrays, metrics = super().aggregate_train(server_round, replies)
        if arrays is None:
            return None, None
        mean = arrays.to_torch_state_dict()
        rate = RECIPE.server_rate * (1 - (server_round - 1) / self.rounds)
        return ArrayRecord({n: w + rate * (mean[n] - w) for n, w in self.weights.items()}), metrics


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    rounds, out = int(config["rounds"]), Path(str(config["out"]))
    strategy = SteppingFedAvg(int(config["per-round"]), rounds)
    if config["capture"]:
        strategy = fedasr.PassiveAdversary(strategy, out=str(config["capture"]))

    def save(server_round: int, arrays: ArrayRecord) -> None:
        out.mkdir(parents=True, exist_ok=True)
        save_file(arrays.to_torch_state_dict(), out / f"round-{server_round}.safetensors")

    if RECIPE.is_summed:
        strategy = fedasr.SecureAggregation(strategy, RECIPE.spec)
    strategy.start(grid, ArrayRecord(trained()), num_rounds=rounds, evaluate_fn=save)
