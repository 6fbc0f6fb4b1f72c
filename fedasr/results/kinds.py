"""Every kind of result. Importing one is what lets `Result.load` read it."""

import fedasr.results.comparison
import fedasr.results.recommendation
import fedasr.results.summaries
import fedasr.results.training
import fedasr.results.verification  # noqa: F401
from fedasr.results.questions import Result

__all__ = ["Result"]
