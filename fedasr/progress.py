"""How long work says where it stands."""

from collections.abc import Callable

Progress = Callable[[int, int], None]
"""Called with the steps done and due in the current stage."""


def silent(done: int, due: int) -> None:
    """Progress that nobody watches."""
