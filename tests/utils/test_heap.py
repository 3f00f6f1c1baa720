"""What glibc does with freed memory, in a process of its own."""

import platform

import pytest

from ..support import python

SCRIPT = """
import os
from repadapter_d2.utils.heap import keep_freed_memory

def megabytes():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20

start = megabytes()
with keep_freed_memory():
    blocks = [b"x" * (size << 20) for size in [10] * 20]
    del blocks
    print(megabytes() - start)
print(megabytes() - start)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_kept_inside_the_block_and_returned_after_it():
    inside, after = map(int, python("-c", SCRIPT).stdout.split())
    assert inside > 180 and after < 20
