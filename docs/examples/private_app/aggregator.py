"""The server: it sees only each round's mean update, and steps along it."""

import random
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Context
from flwr.common import FitIns, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import Grid, ServerApp
from recipe import Recipe, trained
from safetensors.numpy import save_file

import fedasr

app = ServerApp()


class SteppingFedAvg(FedAvg):
    def __init__(self, recipe: Recipe, out: Path) -> None:
        self.weights = {name: p.detach().numpy().copy() for name, p in trained(recipe).items()}
        start = ndarrays_to_parameters(list(self.weights.values()))
        super().__init__(fraction_evaluate=0, initial_parameters=start)
        self.recipe, self.out, self.turns = recipe, out, Counter[str]()
        self.save(0)

    def configure_fit(self, server_round: int, parameters: Any, client_manager: Any) -> Any:
        """Devices take equal turns. Drawn at random, many would run out of budget."""
        client_manager.wait_for(self.recipe.per_round)
        devices = list(client_manager.all().values())
        devices.sort(key=lambda device: (self.turns[device.cid], random.random()))
        chosen = devices[: self.recipe.per_round]
        self.turns.update(device.cid for device in chosen)
        return [(device, FitIns(parameters, {"round": server_round})) for device in chosen]

    def aggregate_fit(self, server_round: int, results: Any, failures: Any) -> Any:
        # SecAgg+ has put the same mean into every result.
        mean = parameters_to_ndarrays(results[0][1].parameters)
        rate = self.recipe.server_rate * (1 - (server_round - 1) / self.recipe.rounds)
        for weights, step in zip(self.weights.values(), mean, strict=True):
            weights += (rate * step).astype(np.float32)
        self.save(server_round)
        return ndarrays_to_parameters(list(self.weights.values())), {}

    def save(self, server_round: int) -> None:
        self.out.mkdir(parents=True, exist_ok=True)
        save_file(self.weights, self.out / f"round-{server_round}.safetensors")


@app.main()
def main(grid: Grid, context: Context) -> None:
    recipe = Recipe.read(context.run_config)
    strategy = SteppingFedAvg(recipe, Path(str(context.run_config["out"])))
    settings = fedasr.secagg_settings(
        recipe.mod_spec, per_round=recipe.per_round, dropouts=recipe.dropouts
    )
    workflow = DefaultWorkflow(fit_workflow=SecAggPlusWorkflow(**settings))
    workflow(grid, LegacyContext(context, ServerConfig(num_rounds=recipe.rounds), strategy))
