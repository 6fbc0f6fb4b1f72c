"""What this machine has, how training uses it, and how its cores share other work."""

import ctypes
import os
import platform
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal, TypeVar

import psutil
import torch
from threadpoolctl import threadpool_limits
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedasr.errors import InputError, counted

Precision = Literal["fp32", "bf16"]
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# oneDNN keeps a compiled kernel for each input length, which grows by gigabytes over a corpus.
_KERNEL_CACHE_LIMITS = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128", "LRU_CACHE_CAPACITY": "128"}
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
# cuDNN's attention is left out, as it makes a new plan for each length of recording.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# Below this many values, handing tensors to threads takes longer than the work.
_WORTH_SHARING = 2**20
_BYTES_UNDER_WAY = 2**28


@dataclass(frozen=True)
class Hardware:
    device: Literal["cpu", "cuda"]
    precision: Precision

    def autocast(self) -> AbstractContextManager[object]:
        """Weights stay float32: one step is too small to survive rounding to bfloat16."""
        return torch.autocast(self.device, torch.bfloat16, enabled=self.precision == "bf16")

    @contextmanager
    def kernels(self, network: torch.nn.Module) -> Iterator[None]:
        """Choose a GPU's kernels for this network's forward and backward passes."""
        if self.device == "cpu":
            yield
            return
        cudnn = torch.backends.cudnn
        # cuDNN has no backward pass for a recurrent layer in eval mode.
        recurrent = (m for m in network.modules() if isinstance(m, torch.nn.RNNBase))
        is_usable = cudnn.enabled and all(layer.training for layer in recurrent)
        # TF32 would round the convolutions, whose updates the attacks read, to 10 bits.
        flags = cudnn.flags(is_usable, deterministic=cudnn.deterministic, allow_tf32=False)
        with flags, sdpa_kernel(_ATTENTION):
            yield

    def nearest(self, precision: Precision = "fp32") -> "Hardware":
        """What the server computes on. It may lack the GPU that its clients have."""
        return detect_hardware(precision, "auto" if self.device == "cuda" else "cpu")


def detect_hardware(precision: Precision | Literal["auto"], device: str = "auto") -> Hardware:
    """The GPU where there is one, and bfloat16 where the device computes it natively."""
    cuda = device != "cpu" and has_gpu()
    if device == "cuda" and not cuda:
        raise InputError(
            "device is 'cuda', but PyTorch finds no GPU that it was built for. Use cpu or auto."
        )
    if precision == "auto":
        precision = "bf16" if _has_native_bf16(cuda) else "fp32"
    return Hardware("cuda" if cuda else "cpu", precision)


def has_gpu() -> bool:
    """Whether there is one that this build of PyTorch has code for. It warns of any other."""
    if not torch.cuda.is_available():
        return False
    major, minor = torch.cuda.get_device_capability()
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    # Compiled code runs on the later cards of its generation, and PTX on all later ones.
    return not built or any(
        (int(generation), int(step)) <= (major, minor)
        and (kind == "compute" or int(generation) == major)
        for kind, generation, step in built
    )


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks instead of returning them. For processes that are ours alone.

    Training frees and reallocates the same tensors, and faulting their pages in again is slow.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        # A thread's own arena would hand its blocks back all the same.
        libc.mallopt(_M_ARENA_MAX, 1)


def trim_freed_memory() -> None:
    """Return the gaps that arrays of varying size leave between the kept blocks."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def prepare_process(threads: int | None) -> None:
    """Call before the first forward pass of a process."""
    for name, limit in _KERNEL_CACHE_LIMITS.items():
        os.environ.setdefault(name, limit)
    if threads:
        torch.set_num_threads(threads)


@contextmanager
def serial_operations() -> Iterator[None]:
    """Each operation stays on one thread.

    Fitting takes thousands of small ones. Split over threads, each waits for the slowest, which on
    a busy machine makes the whole several times slower.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1):
            yield
    finally:
        torch.set_num_threads(threads)


def _has_native_bf16(cuda: bool) -> bool:
    if cuda:
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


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


def values_at_once(like: torch.Tensor) -> int:
    """So many values stay in a CPU's cache, or keep a GPU busy for longer than a launch takes."""
    return 2**25 if like.is_cuda else 2**19


def pieces(stack: torch.Tensor, multiple: int = 1) -> Sequence[torch.Tensor]:
    """Flattens each tensor of a stack to a row, and cuts rows that are too long to work on."""
    return stack.reshape(len(stack), -1).split(values_at_once(stack) // multiple * multiple, 1)


def map_on_cores(
    work: Callable[[_Item], _Result], items: Iterable[_Item], *read: Mapping[str, torch.Tensor]
) -> list[_Result]:
    """Each item stays with one thread, and so in one core's cache, for all of its operations.

    They are taken in turn if the tensors that they `read` are on a GPU or fetched on demand.
    """
    threads = torch.get_num_threads()
    at_hand = read[0].values() if all(isinstance(each, dict) for each in read) else ()
    if threads > 1 and sum(tensor.numel() for tensor in at_hand if tensor.is_cpu) >= _WORTH_SHARING:
        return list(_pool(threads, os.getpid()).map(work, items))
    return list(map(work, items))


def map_tensors(
    work: Callable[[str, torch.Tensor], _Result], tensors: Mapping[str, torch.Tensor]
) -> dict[str, _Result]:
    results = map_on_cores(lambda name: work(name, tensors[name]), tensors, tensors)
    return dict(zip(tensors, results, strict=True))


def map_bounded(
    work: Callable[[_Item], _Result], items: Iterable[_Item], bytes_each: int
) -> Iterator[_Result]:
    """Yields the results in order, from as many cores as their size allows."""
    threads = min(usable_cores(), _BYTES_UNDER_WAY // max(bytes_each, 1))
    return _pool(threads, os.getpid()).map(work, items) if threads > 1 else map(work, items)


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """Its threads do not split their operations further. A forked process needs its own."""
    pool, all_started = ThreadPoolExecutor(threads), threading.Barrier(threads)
    own = torch.get_num_threads()

    def stay_serial(_: int) -> None:
        # A thread's first call takes on the process's count, so it has to come before our own.
        torch.get_num_threads()
        torch.set_num_threads(1)
        all_started.wait()

    list(pool.map(stay_serial, range(threads)))
    torch.set_num_threads(own)
    return pool
