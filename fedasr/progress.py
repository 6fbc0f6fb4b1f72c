"""How long work says where it stands."""

from typing import Protocol


class Progress(Protocol):
    def __call__(self, done: int, due: int, stage: str = "", /) -> None:
        """The steps done and due in the current stage, such as "training updates"."""


def silent(done: int, due: int, stage: str = "") -> None:
    """Progress that nobody watches."""


def staged(progress: Progress, name: str) -> Progress:
    """For work that is one stage of a larger one. Its own stages are named after this one."""

    def report(done: int, due: int, stage: str = "") -> None:
        progress(done, due, f"{name}, {stage}" if stage else name)

    return report
