"""Replying at a fixed time. The time that training takes follows the length of the speech."""

import contextvars
import ctypes
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_TRAINING_SHARE = 0.9
"""The rest of the time is for stopping the client, and for the noise and the masks."""
_Value = TypeVar("_Value")


class _Overrun(BaseException):
    """This ends a client that is still training. `except Exception` does not catch it."""


class Deadline:
    """A deadline lies so many seconds from now. With `None`, nothing waits and nothing is cut."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds, self._start = seconds, time.monotonic()

    def run(self, work: Callable[[], _Value]) -> _Value:
        """Returns or raises at the same time, whether the work ends early, fails or overruns."""
        if self._seconds is None:
            return work()
        outcome = Future[_Value]()

        def keep_outcome() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

        # A thread, since a signal could not end the wait for a long call into torch.
        thread = threading.Thread(target=contextvars.copy_context().run, args=[keep_outcome])
        thread.daemon = True
        thread.start()
        thread.join(self._left(_TRAINING_SHARE))
        if not outcome.done():
            ident = ctypes.c_ulong(thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(_Overrun))
            raise TimeoutError(f"it overran reply_after, which is {self._seconds:g} s")
        self.wait(_TRAINING_SHARE)
        return outcome.result()

    def wait(self, share: float = 1.0) -> None:
        time.sleep(self._left(share))

    def _left(self, share: float) -> float:
        return max(self._start + share * (self._seconds or 0) - time.monotonic(), 0)
