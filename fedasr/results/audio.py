from fedasr.results.questions import AudioResult, Clip  # noqa: F401
