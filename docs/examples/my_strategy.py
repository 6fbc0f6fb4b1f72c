"""A strategy of your own: fedasr audit --strategy my_strategy:Stalling --rounds 2 ..."""

from collections.abc import Iterable

from flwr.app import Message
from flwr.serverapp.strategy import FedAvg


class Stalling(FedAvg):
    """This server never moves the global model, so each round adds evidence on the same W_g."""

    def __init__(self) -> None:
        super().__init__(fraction_train=0.75, fraction_evaluate=0)

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[None, None]:
        nodes = sorted(reply.metadata.src_node_id for reply in replies)
        print(f"Round {server_round} has the updates of the nodes {nodes}")
        return None, None
