"""One round of Flower's own SecAgg+, with nodes that are function calls."""

from copy import deepcopy

from flwr.app import ConfigRecord, Context, RecordDict
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.compat.common import recorddict_compat as compat
from flwr.server import LegacyContext
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key

from tests.grid import DirectGrid


def secure_round(app, arrays, clients, settings, run_config=None):
    """The mean that the strategy gets, or `None` if the round was given up."""
    grid = DirectGrid(lambda message, context: app(deepcopy(message), context), clients, run_config)
    strategy = FedAvg(on_fit_config_fn=lambda number: {"round": number})
    context = LegacyContext(Context(1, 0, {}, RecordDict(), {}), strategy=strategy)
    for node in grid.get_node_ids():
        context.client_manager.register(GridClientProxy(node, grid, 1))
    start = compat.parameters_to_arrayrecord(ndarrays_to_parameters(arrays), True)
    context.state[MAIN_PARAMS_RECORD] = start
    context.state[MAIN_CONFIGS_RECORD] = ConfigRecord({Key.CURRENT_ROUND: 1})
    SecAggPlusWorkflow(**settings)(grid, context)
    if (mean := context.state[MAIN_PARAMS_RECORD]) is start:
        return None
    return parameters_to_ndarrays(compat.arrayrecord_to_parameters(mean, True))
