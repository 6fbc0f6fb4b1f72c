from fedasr.results.questions import SpeakerResult  # noqa: F401
