from fedasr.results.base import Report  # noqa: F401
