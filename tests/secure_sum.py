"""Rounds of both secure sums, with nodes that are function calls."""

from copy import deepcopy

import numpy as np
from flwr.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Context,
    Error,
    Message,
    MetricRecord,
    RecordDict,
)
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.compat.common import recorddict_compat as compat
from flwr.server import LegacyContext
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key

from tests.grid import DirectGrid


def stage_of(message):
    records = message.content.config_records
    if "fedasr-protocol" in records:
        return records["fedasr-protocol"]["json"].split('"')[3]
    return records.get("secaggplus_configs", {}).get("stage")


def fleet(app, nodes, lost=None, run_config=None):
    """`lost` names the stage at which a node stops answering. An exception is an error reply."""

    def client(message, context):
        if (stage := stage_of(message)) and grid.lost.get(context.node_id) == stage:
            return Message(Error(0, "offline"), reply_to=message)
        try:
            return app(deepcopy(message), context)
        except Exception as error:
            grid.raised.append(str(error))
            return Message(Error(2, str(error)), reply_to=message)

    grid = DirectGrid(client, nodes, run_config)
    grid.lost, grid.raised = lost or {}, []
    return grid


def record(**arrays):
    return ArrayRecord({name: Array(np.asarray(values)) for name, values in arrays.items()})


def stepping_app(mod, sends="weights", action="default"):
    """Node N moves every weight by N / 1000."""
    app = ClientApp(mods=[mod])

    @app.train(action)
    def train(message, context):
        start = {name: array.numpy() for name, array in message.content["arrays"].items()}
        moved = {n: (sends == "weights") * w + context.node_id / 1000 for n, w in start.items()}
        metrics = MetricRecord({"num-examples": 7 * context.node_id, "loss": 0.25})
        return Message(RecordDict({"arrays": record(**moved), "m": metrics}), reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        metrics = MetricRecord({"num-examples": 3, "wer": 0.5})
        return Message(RecordDict({"m": metrics}), reply_to=message)

    return app


def legacy_round(grid, arrays, workflow):
    """The mean that the strategy gets from Flower's SecAgg+, or `None` if it gave up the round."""
    strategy = FedAvg(on_fit_config_fn=lambda number: {"round": number})
    context = LegacyContext(Context(1, 0, {}, RecordDict(), {}), strategy=strategy)
    for node in grid.get_node_ids():
        context.client_manager.register(GridClientProxy(node, grid, 1))
    start = compat.parameters_to_arrayrecord(ndarrays_to_parameters(arrays), True)
    context.state[MAIN_PARAMS_RECORD] = start
    context.state[MAIN_CONFIGS_RECORD] = ConfigRecord({Key.CURRENT_ROUND: 1})
    workflow(grid, context)
    if (mean := context.state[MAIN_PARAMS_RECORD]) is start:
        return None
    return parameters_to_ndarrays(compat.arrayrecord_to_parameters(mean, True))
