"""Rounds of secure aggregation, with nodes that are function calls."""

from copy import deepcopy

import numpy as np
from flwr.app import (
    Array,
    ArrayRecord,
    Error,
    Message,
    MetricRecord,
    RecordDict,
)
from flwr.clientapp import ClientApp

from fedasr.flower.secure_sum import PACKET, Packet
from tests.grid import DirectGrid


def stage_of(message):
    records = message.content.config_records
    return Packet.read(message).stage if PACKET in records else None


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
