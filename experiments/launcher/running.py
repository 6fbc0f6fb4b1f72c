"""The one place that chooses an engine. Flower is started only if a device has to train."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from experiments.launcher.launch import COMPONENTS, on_cluster, run_app, workers_for
from fedasr.errors import InputError, Problems
from fedasr.hardware.machine import trim_freed_memory
from fedasr.options.base import Options
from fedasr.progress import Progress
from fedasr.report.output import check_inputs_stay
from fedasr.results.kinds import Result
from fedasr.storage.files import Say, check_output, occupied
from server.engines.local import LocalEngine
from server.federation.runtime import Job, Runtime, runtime_for


def run_job(
    prepare: Callable[[Any, Runtime], Job], config: Options, progress: Progress, say: Say
) -> Sequence[Any]:
    """Returns the job's results. Its options are checked here, before any engine starts."""
    with ExitStack() as stack:
        runtime = stack.enter_context(
            runtime_for(config, LocalEngine(config.clients), progress, say)
        )
        try:
            job = prepare(config, runtime)
        except InputError as error:
            # `occupied` would refuse the folder only once these problems are mended.
            problems = Problems(error.problems)
            with problems.gather():
                check_output(config.out)
            problems.raise_any()
        check_inputs_stay(config)
        for folder in sorted({config.out, *job.folders}):
            stack.enter_context(occupied(folder, say))
        # This machine's hardware says nothing of a cluster's, and it is part of each key.
        if config.engine == "local" or not (on_cluster() or job.needs_devices()):
            return job.run()
        folders = job.folders
        del job
        trim_freed_memory()
        run_app(COMPONENTS, config.to_run_config(), workers_for(config.compute), progress)
        return list(map(Result.load, folders))
