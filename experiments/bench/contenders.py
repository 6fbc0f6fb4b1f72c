"""One turn of one contender, in a process of its own. It prints its seconds for an update."""

import sys
import time
from dataclasses import replace

from experiments.api import run_prepared
from experiments.bench import plain, stock
from experiments.flower.federation import federation_for
from experiments.flower.launcher import run_app, run_audits
from fedasr.config import AuditConfig
from fedasr.training.hardware import detect_hardware, keep_freed_memory, prepare_process
from server.preparation import prepare
from server.status import Progress


def _bare(config: AuditConfig, progress: Progress) -> None:
    keep_freed_memory()
    hardware = detect_hardware(config.precision, config.device)
    network, examples = plain.load(config, stock=False)
    for done, example in enumerate(examples, start=1):
        plain.bare_pass(network.to(hardware.device), example, hardware)
        progress(done, len(examples))


def _script(config: AuditConfig, progress: Progress) -> None:
    network, examples = plain.load(config, stock=True)
    network.to(detect_hardware("fp32", config.device).device)
    for done, example in enumerate(examples, start=1):
        plain.plain_update(network, example, config.recipe.lr)
        progress(done, len(examples))


def _stock_flower(config: AuditConfig, progress: Progress) -> None:
    nodes = len(prepare(config).plan.samples)
    federation = replace(federation_for(config), nodes=nodes)
    run_app(stock.COMPONENTS, config.to_run_config(), federation, progress)


def _local(config: AuditConfig, progress: Progress) -> None:
    keep_freed_memory()
    run_prepared(prepare(config.but(engine="local")), progress)


def _flower(config: AuditConfig, progress: Progress) -> None:
    run_audits(config, federation_for(config), progress)


BARE, SCRIPT, STOCK = "bare forward and backward pass", "plain script", "stock Flower"
CONTENDERS = {
    BARE: _bare,
    SCRIPT: _script,
    "local engine": _local,
    STOCK: _stock_flower,
    "flower engine": _flower,
}


def main(name: str, config: AuditConfig) -> None:
    prepare_process(config.threads)
    ticks: dict[int, float] = {}

    def tick(done: int, due: int) -> None:
        ticks.setdefault(done, time.perf_counter())

    CONTENDERS[name](config, tick)
    # From the end of the first update, which also pays for starting up.
    first, last = min(done for done in ticks if done), max(ticks)
    print((ticks[last] - ticks[first]) / max(last - first, 1))


if __name__ == "__main__":
    main(sys.argv[1], AuditConfig.model_validate_json(sys.argv[2]))
