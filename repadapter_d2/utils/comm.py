"""Detectron2's object exchange between ranks, without its limit of 30 minutes on the wait."""

from typing import Any

from detectron2.utils import comm


def all_gather(value: Any) -> list[Any]:
    """Return every rank's value, on every rank."""
    # Beside NCCL, Detectron2 sends objects through a gloo group whose timeout cannot be set.
    # So the ranks first meet in the main group, which has the launcher's timeout.
    comm.synchronize()
    return comm.all_gather(value)


def gather(value: Any) -> list[Any]:
    """Return every rank's value on the main rank, and [] on the others."""
    comm.synchronize()
    return comm.gather(value)


def from_main_rank(value: Any) -> Any:
    """Return the main rank's value, on every rank."""
    return all_gather(value)[0]


def any_rank(flag: bool) -> bool:
    """Return whether any rank's flag is set. The exchange is between hosts, so no GPU waits."""
    return any(comm.all_gather(flag))
