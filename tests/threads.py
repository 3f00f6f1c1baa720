"""The threads of this process as Linux lists them, native ones included."""

import time
from pathlib import Path


def threads():
    return set(Path("/proc/self/task").iterdir())


def assert_ended(started):
    """A gloo thread that outlives its group aborts Python's exit, though only now and then."""
    assert started
    deadline = time.monotonic() + 20  # A joined thread stays listed for a moment.
    while started & threads():
        assert time.monotonic() < deadline, "gloo's threads outlived the process group"
        time.sleep(0.01)
