from fedasr.results.findings import Stopped  # noqa: F401
