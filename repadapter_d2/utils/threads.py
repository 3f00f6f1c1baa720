"""Work on several images at once, which uses cores better than splitting each small operator."""

import ctypes
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")

#: The images that are worked on at once have about this many pixels in all, to bound the memory.
MAX_PIXELS_AT_ONCE = 4_000_000
#: PyTorch's library, through which those that it links to are found.
_PYTORCH = ctypes.CDLL(torch._C.__file__)


def images_at_once(pixels: int) -> int:
    """Return on how many images of up to this many pixels a CPU should work at once."""
    return max(min(torch.get_num_threads(), MAX_PIXELS_AT_ONCE // max(pixels, 1)), 1)


def map_in_threads(
    function: Callable[[Item], Result], items: Sequence[Item], at_once: int
) -> list[Result]:
    """Return the result for each item. Up to `at_once` threads share PyTorch's cores.

    The function must draw no random numbers, and must set its own gradient mode and autocast.
    """
    cores, threads = torch.get_num_threads(), min(at_once, len(items))
    if threads <= 1:
        return list(map(function, items))
    _put_idle_threads_to_sleep()
    torch.set_num_threads(max(cores // threads, 1))  # New threads start with this number.
    try:
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(function, items))
    finally:
        torch.set_num_threads(cores)


def _put_idle_threads_to_sleep() -> None:
    """LLVM's and Intel's OpenMP threads otherwise spin for 200 ms, on the cores that ours need."""
    if hasattr(_PYTORCH, "kmp_get_blocktime"):
        milliseconds = _PYTORCH.kmp_get_blocktime()
        _PYTORCH.kmp_set_blocktime(0)
        torch.zeros(torch.get_num_threads() << 16)  # Work for each, after which it reads that time.
        _PYTORCH.kmp_set_blocktime(milliseconds)
