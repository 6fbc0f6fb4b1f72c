from fedasr.results.findings import RoundResult, round_result  # noqa: F401
