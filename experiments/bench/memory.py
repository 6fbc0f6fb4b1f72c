"""The peak memory of a process and all that it starts."""

import subprocess
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

_SAMPLE_SECONDS, _NEW_HIGH = 0.1, 1.005


def peak_memory(process: subprocess.Popen[bytes]) -> int:
    """Waits for its end. Pages that processes share count once, where the system can tell."""
    peak, most_resident, root = 0, 0, psutil.Process(process.pid)
    while process.poll() is None:
        # Reading the shares stalls the processes that are being timed, so it waits for a new high.
        resident = _total(root, lambda member: member.memory_info().rss)
        if resident > _NEW_HIGH * most_resident:
            most_resident, peak = resident, max(peak, _total(root, _share))
        time.sleep(_SAMPLE_SECONDS)
    return peak


def _share(process: psutil.Process) -> int:
    usage = process.memory_full_info()
    return getattr(usage, "pss", usage.rss)


def _total(root: psutil.Process, size: Callable[[psutil.Process], int]) -> int:
    total = 0
    with suppress(psutil.Error):
        for member in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                total += size(member)
    return total
