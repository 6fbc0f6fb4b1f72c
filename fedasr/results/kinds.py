"""Every kind of result. Importing one is what lets `Result.load` read it."""

from fedasr.results import defenses, recommendation, summaries  # noqa: F401
from fedasr.results.questions import Result as Result
