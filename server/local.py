"""The `local` engine: the same client and adversary code, in this process and without Flower."""

from functools import cached_property

from clients.host import Host
from fedasr.config import AuditConfig
from fedasr.corpora.catalog import read_corpora
from fedasr.models.weights import RunningMean, Weights, all_finite
from fedasr.training.hardware import Hardware, detect_hardware
from fedasr.training.task import failure_reason
from server.jobs import Job


class NotStored(Exception):
    """An update has to be trained."""


class LocalEngine:
    def __init__(self, config: AuditConfig) -> None:
        self._config = config

    def hardware(self) -> Hardware:
        return detect_hardware(self._config.precision, self._config.device)

    def run(self, job: Job) -> Weights | None:
        host, device = self._host, self.hardware().device
        weights = {name: tensor.to(device) for name, tensor in job.model.weights.items()}
        mean = RunningMean(weights)
        for task in job.tasks:
            try:
                reply = host.run(task, weights)
            except Exception as error:
                job.fail(task.id, failure_reason(error))
                continue
            if not all_finite(reply.weights.values()):
                job.fail(task.id, "the update is not finite")
                continue
            job.losses[task.id] = reply.loss
            job.observe(task.id, weights, reply.weights)
            mean.add(reply.weights, reply.examples)
        return {name: tensor.cpu() for name, tensor in mean.finish().items()} or None

    @cached_property
    def _host(self) -> Host:
        return Host(self._config, read_corpora(self._config.corpora, self._config.columns))


class StoreOnly(LocalEngine):
    """Serves an audit whose updates are all stored, so that no federation has to start."""

    def run(self, job: Job) -> Weights | None:
        raise NotStored
