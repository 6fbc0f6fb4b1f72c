"""The commands that plain `flwr run` can run, by name."""

from collections.abc import Callable, Mapping
from typing import Any

from server.audit.request import audit_job
from server.federation.runtime import Job, Runtime
from server.training.training import training_job

Jobs = Mapping[str, Callable[[Any, Runtime], Job]]
"""Each checks its options, and raises `InputError` before anything is trained."""

JOBS: Jobs = {"audit": audit_job, "train": training_job}
