"""One timed turn of one way to make updates, in a process of its own."""

import sys
import time
from dataclasses import replace

from experiments.bench import stock
from experiments.launcher.launch import COMPONENTS, federation_for, run_app
from fedasr.config import AuditConfig
from fedasr.progress import Progress
from fedasr.training.hardware import detect_hardware, keep_freed_memory, prepare_process
from server.audit import run_audit
from server.local_engine import LocalEngine
from server.preparation import prepare


def _bare(config: AuditConfig, progress: Progress) -> None:
    keep_freed_memory()
    hardware = detect_hardware(config.precision, config.device)
    network, examples = stock.load(config, stock=False)
    for done, example in enumerate(examples, start=1):
        stock.bare_pass(network.to(hardware.device), example, hardware)
        progress(done, len(examples))


def _script(config: AuditConfig, progress: Progress) -> None:
    network, examples = stock.load(config, stock=True)
    network.to(detect_hardware("fp32", config.device).device)
    for done, example in enumerate(examples, start=1):
        stock.plain_update(network, example, config.recipe.lr)
        progress(done, len(examples))


def _stock_flower(config: AuditConfig, progress: Progress) -> None:
    nodes = len(prepare(config).plan.samples)
    federation = replace(federation_for(config), nodes=nodes)
    run_app(stock.COMPONENTS, config.to_run_config(), federation, progress)


def _local(config: AuditConfig, progress: Progress) -> None:
    keep_freed_memory()
    run_audit(prepare(config), LocalEngine(config), progress)


def _flower(config: AuditConfig, progress: Progress) -> None:
    run_app(COMPONENTS, config.to_run_config(), federation_for(config), progress)


BARE, SCRIPT, STOCK = "bare forward and backward pass", "plain script", "stock Flower"
METHODS = {
    BARE: _bare,
    SCRIPT: _script,
    "local engine": _local,
    STOCK: _stock_flower,
    "flower engine": _flower,
}


def main(name: str, config: AuditConfig) -> None:
    prepare_process(config.threads)
    ticks: dict[int, float] = {}

    def tick(done: int, due: int, stage: str = "") -> None:
        ticks.setdefault(done, time.perf_counter())

    METHODS[name](config, tick)
    # From the end of the first update, which also pays for starting up.
    first, last = min(done for done in ticks if done), max(ticks)
    print((ticks[last] - ticks[first]) / max(last - first, 1))


if __name__ == "__main__":
    main(sys.argv[1], AuditConfig.model_validate_json(sys.argv[2]))
