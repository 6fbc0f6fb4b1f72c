"""Every command that has simulated devices train, by name."""

from experiments.studies.compare.compare import comparison_job
from experiments.studies.recommend.recommend import recommendation_job
from server import jobs

JOBS: jobs.Jobs = {**jobs.JOBS, "compare": comparison_job, "recommend": recommendation_job}
