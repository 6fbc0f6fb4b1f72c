from fedasr.results.questions import TextResult  # noqa: F401
