"""A cache of the work done on each training image, within a limit and within the free memory."""

import time
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from .resources import spare_memory

Result = TypeVar("Result")


class WorkCache(Generic[Result]):
    """Keeps results until it is full, and counts what the others cost, for the cost model.

    Nothing is evicted: each epoch visits every image, so any image is as good to keep.
    """

    def __init__(self, max_bytes: int, size_of: Callable[[Result], int]) -> None:
        self.free_bytes, self.size_of = max_bytes, size_of
        self.results: dict[Hashable, Result] = {}
        #: How many results were computed, and their seconds and bytes in all.
        self.computed, self.seconds, self.bytes = 0, 0.0, 0

    def get(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        if key in self.results:
            return self.results[key]
        started = time.perf_counter()
        result = compute()
        size = self.size_of(result)
        self.computed, self.bytes = self.computed + 1, self.bytes + size
        self.seconds += time.perf_counter() - started
        if size <= self.free_bytes and size <= spare_memory():
            self.results[key], self.free_bytes = result, self.free_bytes - size
        return result
