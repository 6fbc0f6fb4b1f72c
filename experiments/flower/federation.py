"""How many clients train at once, and what each of them gets."""

import os
from dataclasses import dataclass

import psutil
import torch

from fedasr.config import AuditConfig
from fedasr.machine import usable_cores
from fedasr.training.hardware import detect_hardware

# One update gains little from more threads, and each worker holds several copies of the model.
_THREADS_A_WORKER, _BYTES_A_WORKER = 4, 8 * 2**30


@dataclass(frozen=True)
class Federation:
    nodes: int
    workers: int
    threads: int
    gpu_share: float = 0.0

    @classmethod
    def for_audit(cls, config: AuditConfig) -> "Federation":
        if _on_cluster():
            # This machine says nothing about the cluster's.
            workers, share = config.workers or 2, config.gpu_share * (config.device == "cuda")
            return cls(workers + 1, workers, config.threads or 2, share)
        cores, share = usable_cores(), 0.0
        by_cores = cores // (config.threads or _THREADS_A_WORKER)
        workers = max(min(by_cores, psutil.virtual_memory().available // _BYTES_A_WORKER), 1)
        if detect_hardware(config.precision, config.device).device == "cuda":
            share = config.gpu_share
            workers = torch.cuda.device_count() * int(1 / share)
        workers = config.workers or workers
        return cls(workers + 1, workers, config.threads or max(cores // workers, 1), share)

    def __str__(self) -> str:
        """As `flwr run --federation-config` takes it."""
        options = {
            "num-supernodes": self.nodes,
            "client-resources-num-cpus": self.threads,
            "client-resources-num-gpus": self.gpu_share,
        }
        if not _on_cluster():
            options["init-args-num-cpus"] = self.workers * self.threads
        return " ".join(f"{key}={value}" for key, value in options.items())


def _on_cluster() -> bool:
    return "RAY_ADDRESS" in os.environ
