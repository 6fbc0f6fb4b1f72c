"""Sharing work between a CPU's cores, in pieces that need not wait for each other."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch

from fedasr.hardware.machine import usable_cores

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# Below this many values, handing tensors to threads takes longer than the work.
_WORTH_SHARING = 2**20
_BYTES_UNDER_WAY = 2**28


def map_tensors(
    work: Callable[[str, torch.Tensor], _Result], tensors: Mapping[str, torch.Tensor]
) -> dict[str, _Result]:
    """Each tensor stays with one thread, and so in one core's cache, for all of its operations.

    Tensors on a GPU, and those that are fetched on demand, are taken in turn.
    """
    threads = torch.get_num_threads()
    if threads > 1 and isinstance(tensors, dict) and _is_large_and_on_cpu(tensors):
        results = _pool(threads, os.getpid()).map(work, tensors, tensors.values())
        return dict(zip(tensors, results, strict=True))
    return {name: work(name, tensor) for name, tensor in tensors.items()}


def map_bounded(
    work: Callable[[_Item], _Result], items: Iterable[_Item], bytes_each: int
) -> Iterator[_Result]:
    """Yields the results in order, from as many cores as their size allows."""
    items = list(items)
    if (threads := min(usable_cores(), len(items), _BYTES_UNDER_WAY // max(bytes_each, 1))) < 2:
        yield from map(work, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(work, items)


def _is_large_and_on_cpu(tensors: dict[str, torch.Tensor]) -> bool:
    return sum(tensor.numel() for tensor in tensors.values() if tensor.is_cpu) >= _WORTH_SHARING


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """Its threads do not split their operations further. A forked process needs its own."""
    pool, all_started = ThreadPoolExecutor(threads), threading.Barrier(threads)

    def stay_serial(_: int) -> None:
        # A thread's first call takes on the process's count, so it has to come before our own.
        torch.get_num_threads()
        torch.set_num_threads(1)
        all_started.wait()

    list(pool.map(stay_serial, range(threads)))
    torch.set_num_threads(threads)
    return pool
