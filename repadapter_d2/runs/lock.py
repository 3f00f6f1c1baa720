"""Keep two runs from writing to one folder at the same time."""

import contextlib
import errno
import os
import sys

from detectron2.utils import comm

from ..utils.comm import from_main_rank
from ..utils.errors import UserError
from .folder import RunFolder


class FolderLock(contextlib.ExitStack):
    """Holds the operating system's lock on a run folder, which ends when its process does.

    An existing folder is locked at once, and a new one by `claim`. Every rank must do both.
    """

    def __init__(self, folder: RunFolder) -> None:
        super().__init__()
        self.folder, self.held = folder, False
        if from_main_rank(folder.path.exists()):
            self.claim(new=False)

    def claim(self, new: bool = True) -> None:
        """Create and lock the folder. Refuse if another run has it, or has filled a `new` one."""
        if not self.held:
            obstacle = self._lock(new) if comm.is_main_process() else ""
            if obstacle := from_main_rank(obstacle):
                raise UserError(f"OUTPUT_DIR {self.folder.path} {obstacle}.")
            self.held = True

    def _lock(self, new: bool) -> str:
        """Take the lock and return "", or return the reason why that is not possible."""
        path, taken = self.folder.path / ".lock", "is in use by another run"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = self.enter_context(path.open("ab")).fileno()
        except OSError as error:
            return f"cannot be written: {error.strerror}"
        try:
            lock_file(descriptor)
        except OSError as error:  # Any other error: a file system without locks.
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return taken
        # Another run may have come and gone while this one was planned.
        if not path.exists() or not os.path.samestat(path.stat(), os.fstat(descriptor)):
            return taken
        if sys.platform != "win32":  # Which cannot delete an open file.
            self.callback(path.unlink, missing_ok=True)
        return taken if new and self.folder.holds_a_run() else ""


def lock_file(descriptor: int) -> None:
    """Lock an open file exclusively, or raise an OSError without waiting."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        # Not flock, which forked loader workers would inherit and keep after a SIGKILL.
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
