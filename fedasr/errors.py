"""The errors that users see."""

import errno
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

OUT_OF_MEMORY = "out of memory: use fewer workers, shorter recordings or a smaller model"
_CHOICES_SHOWN, _LONGEST_CAUSE = 40, 600


class InputError(ValueError):
    """This error means that a request cannot be run as given. Its `problems` lists each cause."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(self.problems)


class AuditError(RuntimeError):
    """This error means that a request was valid, but the run could not reach a result."""


class UnusableUtterance(ValueError):
    """This error means that one utterance cannot be trained on. The run reports it, and goes on."""


class NotFinite(UnusableUtterance):
    def __init__(self, what: str = "the update") -> None:
        super().__init__(f"{what} is not finite")


class Refusal(ValueError):
    """This error means that a device or a server will not go on with a message as it came."""


class BudgetSpent(Refusal):
    """This error means that a device's ledger cannot pay for another update."""


class GuardRefusal(Refusal):
    def __init__(self, why: str) -> None:
        super().__init__(f"the device's guard refused the weights: {why}")


@dataclass(frozen=True)
class Skipped:
    """A skip names an utterance or a reply that was left out, and gives the reason."""

    path: str
    reason: str
    label: str | None = None
    """This is the class that it would have counted for, where that is known."""
    count: int = 1
    """A count above 1 includes others of the same cause and class, which are not listed."""


class Problems:
    """This gathers the failures of independent checks, so that users can mend them in one go."""

    def __init__(self, found: Iterable[str] = ()) -> None:
        self.found = list(found)

    def add(self, problem: str) -> None:
        self.found.append(problem)

    @contextmanager
    def gather(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.found.extend(error.problems)

    def raise_any(self) -> None:
        if self.found:
            raise InputError(*dict.fromkeys(self.found))


@contextmanager
def failing_as(
    what: str, *errors: type[Exception], fault: type[Exception] = InputError
) -> Iterator[None]:
    """Raises these errors of other code, or else any, as a `fault` that gives their cause."""
    caught = errors or (Exception,)
    try:
        yield
    except (fault, InputError, MemoryError):
        raise
    except caught as error:
        # The message of an error that nobody foresaw may be no more than a key.
        kind = "" if errors else f"{type(error).__name__}: "
        raise fault(f"{what}: {kind}{first_line(error)}") from error


def missing_extra(extra: str, purpose: str) -> InputError:
    remedy = f"In fedasr's folder, run: pip install '.[{extra}]'"
    return InputError(f"{purpose} needs fedasr's extra {extra!r}. {remedy}")


def explain(error: Exception) -> list[str]:
    """What to tell the user of an error that they can act on. Nothing, for a fault of ours."""
    if isinstance(error, InputError):
        return list(error.problems)
    if is_out_of_memory(error):
        return [f"{OUT_OF_MEMORY.capitalize()}."]
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return ["The disk is full. Finished updates are kept: make room, and run it again."]
    # pathlib raises a plain RuntimeError for both.
    if str(error).startswith(("Could not determine home directory", "Symlink loop")):
        return [f"A path cannot be followed: {error}"]
    return [str(error)] if isinstance(error, AuditError | OSError) else []


def is_out_of_memory(error: Exception) -> bool:
    """PyTorch raises a plain RuntimeError for it on a CPU."""
    words = ("out of memory", "can't allocate memory")
    return isinstance(error, MemoryError) or any(phrase in str(error) for phrase in words)


def listing(choices: Iterable[object]) -> str:
    names = [str(choice) for choice in choices]
    rest = len(names) - _CHOICES_SHOWN
    return (", ".join(names[:_CHOICES_SHOWN]) or "none") + (f" and {rest} more" if rest > 0 else "")


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def first_line(error: BaseException) -> str:
    """Returns its message on one line, up to the first line that ends a sentence."""
    message = re.sub(r"^\[Errno -?\d+\] ", "", str(error).strip())
    opening = re.split(r"(?<=[.!?]) *\n", message, maxsplit=1)[0]
    return " ".join(opening.split())[:_LONGEST_CAUSE] or type(error).__name__


def printable(text: str) -> str:
    """Users' text without the characters that a terminal acts on, or that reverse a line."""
    acted_on = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
    return re.sub(acted_on, "\N{REPLACEMENT CHARACTER}", text)
