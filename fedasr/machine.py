"""What this machine has."""

import os
import platform
import re
from pathlib import Path

import psutil

from fedasr.errors import counted


def usable_cores() -> int:
    """Physical cores, as far as this process may run on them."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Small virtual machines report their two threads as one core, and do gain from using both.
    return min(allowed or 1, max(psutil.cpu_count(logical=False) or 1, 2))


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.+)", info.read_text()) if info.is_file() else None
    memory = psutil.virtual_memory().total / 2**30
    cores = counted(usable_cores(), "core")
    return f"{name[1] if name else platform.machine()}, {cores}, {memory:.0f} GiB"
