"""Exchanging objects between ranks, after a wait of any length."""

from typing import Any

from detectron2.utils import comm


def all_gather(value: Any) -> list[Any]:
    # Beside NCCL, Detectron2 sends objects through a gloo group whose 30 minutes cannot be set.
    # So the ranks first meet in the main group, which has the launcher's timeout.
    comm.synchronize()
    return comm.all_gather(value)


def gather(value: Any) -> list[Any]:
    """Every rank's value on the main rank, and [] on the others."""
    comm.synchronize()
    return comm.gather(value)
