"""The Flower ClientApp."""

from dataclasses import replace
from functools import cached_property, partial

from flwr.app import ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode

from clients.client import SimulatedClient
from fedasr.corpora.reading import NODES, absolute_spec, read_corpora, read_corpus
from fedasr.defenses.specs import restore_defenses
from fedasr.errors import InputError
from fedasr.flower import messages
from fedasr.hardware.machine import detect_hardware, keep_freed_memory
from fedasr.models.weights import Weights
from fedasr.options.studies import from_run_config
from fedasr.planning.sources import Inventory, NodeReport
from fedasr.training.task import Failure

_NAME_THE_CORPUS = """Start each SuperNode with --node-config "corpus='ITS CORPUS'"."""

app = ClientApp()


class _Worker:
    """A process keeps this between messages, only to spare loading it again."""

    def __init__(self, context: Context) -> None:
        self.setup = from_run_config(context.run_config).clients
        self.is_deployed = self.setup.corpora[0] == NODES
        if self.is_deployed:
            if "corpus" not in context.node_config:
                raise InputError(_NAME_THE_CORPUS)
            own = absolute_spec(str(context.node_config["corpus"]))
            self.setup = replace(self.setup, corpora=(own,))
        self.global_weights: dict[str, Weights] = {}
        self.last_sent: dict[str, ArrayRecord] = {}

    @cached_property
    def client(self) -> SimulatedClient:
        keep_freed_memory()
        return SimulatedClient(self.setup, read_corpora(self.setup.corpora, self.setup.columns))


_workers: dict[tuple[int, str], _Worker] = {}


@app.query()
def report(message: Message, context: Context) -> Message:
    try:
        worker = _worker(context)
        setup, inventory = worker.setup, None
        if worker.is_deployed:
            inventory = Inventory.of(read_corpus(setup.corpora[0], setup.columns))
        hardware = detect_hardware(setup.precision, setup.device)
        content = NodeReport(hardware, inventory)
    except InputError as error:
        return _failure(message, str(error))
    return Message(RecordDict({messages.NOTE: messages.note(content)}), reply_to=message)


@app.train()
def train(message: Message, context: Context) -> Message:
    worker, assignment = _worker(context), messages.read_note(message, messages.Assignment)
    # Flower's records are cyclic, so they would wait for the garbage collector.
    while worker.last_sent:
        worker.last_sent.popitem()[1].clear()
    if assignment.weights_hash not in worker.global_weights:
        if (sent := messages.weights_in(message)) is None:
            return _failure(message, messages.NEEDS_WEIGHTS)
        # Two are kept, as a server that isolates sends two in turn.
        worker.global_weights = dict(list(worker.global_weights.items())[-1:])
        worker.global_weights[assignment.weights_hash] = dict(sent)
        del sent
        message.content.array_records[messages.ARRAYS].clear()
    try:
        layout = worker.client.model(assignment.model).layout
        task = assignment.task(partial(restore_defenses, layout=layout))
        for reply in worker.client.run(task, worker.global_weights[assignment.weights_hash]):
            worker.last_sent[reply.key] = messages.as_shared_record(reply.weights)
    except Exception as error:
        return _failure(message, messages.failure_text(Failure.of(error)))
    metrics = MetricRecord({messages.EXAMPLES: reply.examples, messages.LOSS: reply.loss or 0.0})
    return Message(RecordDict({**worker.last_sent, messages.METRICS: metrics}), reply_to=message)


def _worker(context: Context) -> _Worker:
    key = (context.run_id, str(context.node_config.get("corpus")))
    if key not in _workers:
        _workers.clear()
        _workers[key] = _Worker(context)
    return _workers[key]


def _failure(message: Message, reason: str) -> Message:
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)
