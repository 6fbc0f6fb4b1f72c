"""One turn of one contender, in a process of its own. It prints its seconds for an update."""

import sys
import time
from collections.abc import Callable
from dataclasses import replace

from experiments.api import prepare_options, run_prepared
from experiments.bench import plain, stock
from experiments.flower.federation import Federation
from experiments.flower.launcher import run_app
from fedasr.config import AuditConfig
from fedasr.training.hardware import detect_hardware, keep_freed_memory, prepare_process
from server.jobs import Progress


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
    nodes = len(prepare_options(config.model_dump())[0].plan.samples)
    federation = replace(Federation.for_audit(config), nodes=nodes)
    run_app(stock.COMPONENTS, config.to_run_config(), federation, progress)


def _engine(name: str) -> Callable[[AuditConfig, Progress], None]:
    def run(config: AuditConfig, progress: Progress) -> None:
        if name == "local":
            keep_freed_memory()
        run_prepared(prepare_options(config.model_dump() | {"engine": name})[0], progress)

    return run


BARE, SCRIPT, STOCK = "bare forward and backward pass", "plain script", "stock Flower"
CONTENDERS = {
    BARE: _bare,
    SCRIPT: _script,
    "local engine": _engine("local"),
    STOCK: _stock_flower,
    "flower engine": _engine("flower"),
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
