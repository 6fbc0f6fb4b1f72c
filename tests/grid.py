"""A Flower grid whose nodes are function calls."""

from itertools import count
from types import SimpleNamespace

from flwr.app import Context, RecordDict

APP = {"fab_id": "test/app", "fab_version": "1.0.0", "fab_hash": "5eed"}
_run_ids = count(1)


def simulated_node():
    return Context(1, 1, {"partition-id": 0}, RecordDict(), {})


class DirectGrid:
    def __init__(self, client, nodes=2, run_config=None):
        run_id = next(_run_ids)
        self.client, self.run = client, SimpleNamespace(run_id=run_id, **APP)
        self.contexts = {
            node: Context(run_id, node, {"partition-id": node - 1}, RecordDict(), run_config or {})
            for node in range(1, nodes + 1)
        }
        self.most_in_flight = 0
        self._pushed, self._ids = {}, count()

    def get_node_ids(self):
        return list(self.contexts)

    def push_messages(self, messages):
        pushed = {str(next(self._ids)): message for message in messages}
        self._pushed |= pushed
        self.most_in_flight = max(self.most_in_flight, len(self._pushed))
        return list(pushed)

    def pull_messages(self, ids):
        messages = [self._pushed.pop(id_) for id_ in ids]
        return [self.client(m, self.contexts[m.metadata.dst_node_id]) for m in messages]

    def send_and_receive(self, messages, timeout=None):
        return self.pull_messages(self.push_messages(messages))
