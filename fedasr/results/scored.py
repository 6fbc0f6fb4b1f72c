from fedasr.results.findings import NOT_THE_VOICE, round_result  # noqa: F401
