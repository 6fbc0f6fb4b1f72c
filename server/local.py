"""The `local` engine: the same client and adversary code, in this process and without Flower."""

from functools import cached_property

from attacks.capture import BadUpdate, capture_update
from clients.host import Host
from fedasr.config import AuditConfig
from fedasr.models.checkpoint import Checkpoint
from fedasr.models.weights import RunningMean, Weights
from fedasr.training.hardware import Hardware, detect_hardware
from fedasr.training.task import failure_reason
from server.jobs import Job


class LocalEngine:
    def __init__(self, config: AuditConfig) -> None:
        self._config = config

    def hardware(self) -> Hardware:
        return detect_hardware(self._config.precision)

    def run(self, job: Job) -> Weights | None:
        host, device = self._host, self.hardware().device
        layout = Checkpoint(self._config.model).layout
        weights = {name: tensor.to(device) for name, tensor in job.weights.items()}
        mean = RunningMean(weights)
        for task in job.tasks:
            try:
                reply = host.run(task, weights)
            except Exception as error:
                job.fail(task.id, failure_reason(error))
                continue
            job.losses[task.id] = reply.loss
            try:
                job.keep(task.id, capture_update(job.featurizers, layout, weights, reply.weights))
            except BadUpdate as error:
                job.fail(task.id, str(error))
            else:
                mean.add(reply.weights, reply.examples)
        return {name: tensor.cpu() for name, tensor in mean.finish().items()} or None

    @cached_property
    def _host(self) -> Host:
        return Host(self._config)
