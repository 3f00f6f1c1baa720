"""Have glibc keep freed memory for the next training step.

By default it returns a step's large tensors to the system, and the next step then spends up to a
fifth of its time in page faults.
"""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

#: The numbers of these two settings in malloc.h.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
#: Where glibc's own rule leaves them, once a process has freed large blocks.
USUAL_TRIM_BYTES, USUAL_MMAP_BYTES = 64 << 20, 32 << 20
KEPT_BYTES = 512 << 20

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@contextlib.contextmanager
def keep_freed_memory() -> Iterator[None]:
    """Keep up to KEPT_BYTES of freed memory inside the block, and return it at the end."""
    _set_trim_threshold(KEPT_BYTES)
    try:
        yield
    finally:
        _set_trim_threshold(USUAL_TRIM_BYTES)
        return_freed_memory()


def return_freed_memory() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def _set_trim_threshold(size: int) -> None:
    if _GLIBC:
        _GLIBC.mallopt(M_MMAP_THRESHOLD, USUAL_MMAP_BYTES)  # Setting either one fixes both.
        _GLIBC.mallopt(M_TRIM_THRESHOLD, size)
