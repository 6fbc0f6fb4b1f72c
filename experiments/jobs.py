"""Every command that has simulated devices train, by name."""

from collections.abc import Callable
from typing import Any

from experiments.studies.compare import comparison_job
from experiments.studies.recommend.recommend import recommendation_job
from server.audit.audit import audit_job
from server.federation.runtime import Job, Runtime
from server.training.training import training_job

JOBS: dict[str, Callable[[Any, Runtime], Job]] = {
    "audit": audit_job,
    "train": training_job,
    "compare": comparison_job,
    "recommend": recommendation_job,
}
"""Each checks its options, and raises `InputError` before anything is trained."""
