"""The peak memory of a process and all that it starts."""

import subprocess
import time
from contextlib import suppress

import psutil

_SAMPLE_SECONDS = 0.25


def peak_memory(process: subprocess.Popen[bytes]) -> int:
    """Waits for its end. Pages that processes share count once, where the system can tell."""
    peak, root = 0, psutil.Process(process.pid)
    while process.poll() is None:
        total = 0
        with suppress(psutil.Error):
            for member in [root, *root.children(recursive=True)]:
                with suppress(psutil.Error):
                    usage = member.memory_full_info()
                    total += getattr(usage, "pss", usage.rss)
        peak = max(peak, total)
        time.sleep(_SAMPLE_SECONDS)
    return peak
