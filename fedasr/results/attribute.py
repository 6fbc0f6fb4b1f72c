from fedasr.results.questions import ClassCount, Result  # noqa: F401
