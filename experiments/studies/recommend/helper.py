"""A second process that works through a study from its other end, and fills the store.

A CPU gets through two trainings side by side in about the time that it takes for one on all of its
cores. The study finds what is done, waits for what is under way, and does the rest by itself.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from experiments.studies.recommend.reached import attack_sums
from experiments.studies.recommend.search import Search
from experiments.studies.recommend.study import candidates_of, prepare_study
from fedasr.hardware.machine import keep_freed_memory, prepare_process
from fedasr.options.studies import RecommendConfig
from fedasr.plugins import ROOT
from fedasr.progress import silent
from server.engines.local import LocalEngine
from server.federation.runtime import Runtime, runtime_for

_BYTES_A_PROCESS, _BYTES_A_WEIGHT = 2**31, 64


@contextmanager
def helped(config: RecommendConfig, runtime: Runtime, weights: int) -> Iterator[None]:
    """Gives half of the threads to a helper, where that is faster and fits into the memory."""
    threads = torch.get_num_threads()
    fits = psutil.virtual_memory().available > 2 * (_BYTES_A_PROCESS + _BYTES_A_WEIGHT * weights)
    is_here = isinstance(runtime.engine, LocalEngine) and runtime.engine.hardware().device == "cpu"
    # The store is not shared with a user's own code.
    if threads < 2 or config.threads or config.plugins or not (is_here and fits):
        yield
        return
    own = config.model_dump_json(exclude_unset=True)
    helper = subprocess.Popen(
        [sys.executable, "-m", __name__, own],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd=ROOT,
        env=os.environ | {"OMP_NUM_THREADS": str(threads // 2)},
    )
    with helper:
        torch.set_num_threads(threads // 2)
        try:
            yield
        finally:
            helper.kill()
            torch.set_num_threads(threads)


def _help(config: RecommendConfig) -> None:
    study = prepare_study(config)
    with runtime_for(config, LocalEngine(config.clients)) as runtime:
        search, tested = Search(config, study.split, runtime), study.split.test
        search.pricing.untrained(tested)
        search.errors(plain := search.undefended(), search.size.clients, tested)
        attack_sums(search.pricing, study.split, config.deployment, silent)
        best = search.tuned(search.best(candidates_of(study, search)[0]))
        search.trial(best, search.size.clients)
        for repeat in range(config.repeats):
            search.errors(best, search.size.clients, tested, repeat)
        if study.prices_public:
            search.public_errors(plain, study.public)


def _end_with_the_parent() -> None:
    """Its end closes our input, even if it was killed."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    keep_freed_memory()
    prepare_process(None)
    _help(RecommendConfig.model_validate_json(sys.argv[1]))
