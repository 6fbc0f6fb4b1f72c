"""The strategy for devices that may each send only a few updates."""

import math
import random
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg
from flwr.serverapp.strategy.strategy_utils import sample_nodes

from fedasr.defenses.deployment import ServerRule
from fedasr.errors import InputError, printable
from fedasr.flower.arrays import log
from fedasr.flower.messages import ARRAYS, EXAMPLES, SPEC, SPENT, as_record, as_weights, weights_in
from fedasr.models.weights import Weights, shapes_of


class Fleet:
    """A fleet is the connected devices, less those that have said that their budget is spent."""

    def __init__(self) -> None:
        self._spent: set[int] = set()
        self._has_warned = False

    def note(self, reply: Message) -> None:
        if reply.has_error() and reply.error.code == SPENT:
            self._spent.add(reply.metadata.src_node_id)

    def left(self, grid: Grid, needed: int) -> list[int]:
        """Returns none once so many are spent that the rest cannot make a round."""
        nodes = [node for node in grid.get_node_ids() if node not in self._spent]
        if len(nodes) >= needed or not self._spent:
            return nodes
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "Training stops: %d devices have spent their privacy budget, and %d are left.",
                *(len(self._spent), len(nodes)),
            )
        return []


class RoundRobinFedAvg(FedAvg):
    """This is FedAvg with equal participation, and a server learning rate that decays to zero.

        fedasr.RoundRobinFedAvg(per_round=500, rounds=200, rate=14).start(grid, arrays, 200)

    Sampling at random would spend many devices' budgets early. All replies count the same, and
    hold weights unless a mod marks them as differences. Integer buffers stay as they were, and half
    precision becomes float32. Devices are not asked to evaluate.

    Args:
        per_round: So many devices train in a round: those that have taken part least.
        rounds: The learning rate falls linearly over so many rounds.
        rate: The server's learning rate in the first round. At 1 it takes the mean of the replies.
    """

    def __init__(self, per_round: int, rounds: int, rate: float = 1.0) -> None:
        if not (per_round >= 1 and rounds >= 1 and 0 < rate < math.inf):
            raise InputError("per_round and rounds are at least 1, and rate is above 0.")
        super().__init__(fraction_evaluate=0, min_train_nodes=per_round)
        self._rule, self._rounds = ServerRule(rate=rate, decays=True), rounds
        self._fleet, self._participations = Fleet(), Counter[int]()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if server_round > self._rounds:
            return []
        sample_nodes(grid, self.min_train_nodes, 0)
        nodes = self._fleet.left(grid, needed=1)
        nodes.sort(key=lambda node: (self._participations[node], random.random()))
        self._participations.update(chosen := nodes[: self.min_train_nodes])
        self._sent, config["server-round"] = dict(as_weights(arrays)), server_round
        content = RecordDict({ARRAYS: arrays, "config": config})
        return [Message(content, node, MessageType.TRAIN) for node in chosen]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        totals: dict[str, torch.Tensor] = {}
        metrics, used, lost = defaultdict[str, list[float]](list), 0, Counter[str]()
        for reply in replies:
            self._fleet.note(reply)
            if (update := self._update_in(reply)) is None:
                lost[str(reply.error.reason) if reply.has_error() else "its arrays do not fit"] += 1
                continue
            used += 1
            totals = {name: totals.get(name, 0) + change for name, change in update.items()}
            for record in reply.content.metric_records.values():
                for name, value in record.items():
                    if name != EXAMPLES and not isinstance(value, list) and math.isfinite(value):
                        metrics[name].append(value)
        for reason, count in lost.most_common(3):
            log.warning(
                "Round %d lost %d of its devices: %s", server_round, count, printable(reason)
            )
        if not used:
            return None, None
        step, arrays = self._rule.rate_in(server_round, self._rounds) / used, dict(self._sent)
        for name, start in self._sent.items():
            if start.is_floating_point():
                wide = torch.promote_types(start.dtype, torch.float32)
                arrays[name] = (start + step * totals[name]).to(wide)
        return as_record(arrays), MetricRecord({n: statistics.fmean(v) for n, v in metrics.items()})

    def _update_in(self, reply: Message) -> Weights | None:
        try:
            update = {name: t.double() for name, t in (weights_in(reply) or {}).items()}
        except Exception:  # NumPy's parser of headers raises errors of many kinds.
            return None
        if shapes_of(update) != shapes_of(self._sent):
            return None
        sends = reply.content.config_records.get(SPEC, ConfigRecord()).get("sends", "weights")
        for name, start in self._sent.items():
            change = update[name] - start.double() if sends == "weights" else update[name]
            # An attention mask holds infinities.
            update[name] = change.where(start.isfinite(), 0)
        return update if all(change.isfinite().all() for change in update.values()) else None
