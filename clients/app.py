"""The Flower ClientApp."""

from collections.abc import Mapping
from functools import cached_property

from flwr.app import ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode

from clients.host import Host
from fedasr.config import AuditConfig
from fedasr.corpora.catalog import NODES, absolute_spec, read_corpora, read_corpus
from fedasr.errors import InputError
from fedasr.flower import protocol
from fedasr.flower.records import as_shared_record, weights_in
from fedasr.models.weights import Weights
from fedasr.planning.sources import Inventory
from fedasr.training.hardware import detect_hardware, keep_freed_memory
from fedasr.training.task import failure_reason

app = ClientApp()


class _Worker:
    """What a process keeps between messages, only to spare loading it again."""

    def __init__(self, context: Context) -> None:
        self.config = AuditConfig.from_run_config(context.run_config)
        self.corpora = _corpora(self.config, context.node_config)
        self.global_weights: dict[str, Weights] = {}
        self.last_sent = ArrayRecord()

    @cached_property
    def host(self) -> Host:
        keep_freed_memory()
        return Host(self.config, read_corpora(self.corpora, self.config.columns))


_workers: dict[tuple[int, str], _Worker] = {}


@app.query()
def report(message: Message, context: Context) -> Message:
    try:
        worker = _worker(context)
        config, inventory = worker.config, None
        if config.corpus == NODES:
            inventory = Inventory.of(read_corpus(worker.corpora[0], config.columns))
        content = protocol.NodeReport(detect_hardware(config.precision, config.device), inventory)
    except InputError as error:
        return _failure(message, str(error))
    return Message(RecordDict({protocol.NOTE: protocol.note(content)}), reply_to=message)


@app.train()
def train(message: Message, context: Context) -> Message:
    worker, assignment = _worker(context), protocol.read_note(message, protocol.Assignment)
    # Flower's records are cyclic, so they would wait for the garbage collector.
    worker.last_sent.clear()
    if assignment.weights_hash not in worker.global_weights:
        if (sent := weights_in(message)) is None:
            return _failure(message, protocol.NEEDS_WEIGHTS)
        worker.global_weights.clear()
        worker.global_weights[assignment.weights_hash] = dict(sent)
        del sent
        message.content.array_records[protocol.ARRAYS].clear()
    try:
        reply = worker.host.run(assignment.task, worker.global_weights[assignment.weights_hash])
    except Exception as error:
        return _failure(message, failure_reason(error))
    worker.last_sent = as_shared_record(reply.weights)
    content = RecordDict({protocol.ARRAYS: worker.last_sent})
    content[protocol.METRICS] = MetricRecord(
        {protocol.EXAMPLES: reply.examples, "loss": reply.loss}
    )
    return Message(content, reply_to=message)


def _worker(context: Context) -> _Worker:
    key = (context.run_id, str(context.node_config.get("corpus")))
    if key not in _workers:
        _workers.clear()
        _workers[key] = _Worker(context)
    return _workers[key]


def _corpora(config: AuditConfig, node_config: Mapping[str, object]) -> list[str]:
    if config.corpus != NODES:
        return config.corpora
    if "corpus" not in node_config:
        raise InputError("""Start each SuperNode with --node-config "corpus='ITS CORPUS'".""")
    return [absolute_spec(str(node_config["corpus"]))]


def _failure(message: Message, reason: str) -> Message:
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)
