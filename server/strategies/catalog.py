"""The strategies by name."""

from server.strategies.fedadam import FedAdam
from server.strategies.fedavg import FedAvg, FedProx
from server.strategies.strategy import Strategy

STRATEGIES: dict[str, type[Strategy]] = {"fedavg": FedAvg, "fedadam": FedAdam, "fedprox": FedProx}
