"""How many clients train at once, and what each of them gets."""

import psutil
import torch

from experiments.flower.launcher import Federation, on_cluster
from fedasr.config import AuditConfig
from fedasr.machine import usable_cores
from fedasr.training.hardware import detect_hardware

# One update gains little from more threads, and each worker holds several copies of the model.
_THREADS_A_WORKER, _BYTES_A_WORKER = 4, 8 * 2**30


def federation_for(config: AuditConfig) -> Federation:
    if on_cluster():
        # This machine says nothing about the cluster's.
        workers, share = config.workers or 2, config.gpu_share * (config.device == "cuda")
        return Federation(workers + 1, workers, config.threads or 2, share)
    cores, share = usable_cores(), 0.0
    by_cores = cores // (config.threads or _THREADS_A_WORKER)
    workers = max(min(by_cores, psutil.virtual_memory().available // _BYTES_A_WORKER), 1)
    if detect_hardware(config.precision, config.device).device == "cuda":
        share = config.gpu_share
        workers = torch.cuda.device_count() * int(1 / share)
    workers = config.workers or workers
    # A spare node keeps a GPU busy while the server reads a reply. A CPU is busy anyway.
    nodes = workers + bool(share)
    return Federation(nodes, workers, config.threads or max(cores // workers, 1), share)
