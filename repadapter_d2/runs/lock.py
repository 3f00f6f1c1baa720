"""One run to a folder."""

import contextlib
import errno
import os
import sys

from detectron2.utils import comm

from ..errors import UserError
from ..ranks import all_gather
from .folder import RunFolder


class FolderLock(contextlib.ExitStack):
    """The operating system's lock on a file, which ends with its process however that dies.

    A folder that exists is held from the start, and a new one from `claim`. Every rank calls both.
    """

    def __init__(self, folder: RunFolder) -> None:
        super().__init__()
        self.folder, self.held = folder, False
        if all_gather(folder.path.exists())[0]:
            self.claim(new=False)

    def claim(self, new: bool = True) -> None:
        if not self.held:
            obstacle = self._lock(new) if comm.is_main_process() else ""
            if obstacle := all_gather(obstacle)[0]:
                raise UserError(f"OUTPUT_DIR {self.folder.path} {obstacle}.")
            self.held = True

    def _lock(self, new: bool) -> str:
        path, taken = self.folder.path / ".lock", "is in use by another run"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = self.enter_context(path.open("ab")).fileno()
        except OSError as error:
            return f"cannot be written: {error.strerror}"
        try:
            lock(descriptor)
        except OSError as error:  # Any other error: a file system without locks.
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return taken
        # Another run may have come and gone while this one was planned.
        if not path.exists() or not os.path.samestat(path.stat(), os.fstat(descriptor)):
            return taken
        if sys.platform != "win32":  # Which cannot delete an open file.
            self.callback(path.unlink, missing_ok=True)
        return taken if new and self.folder.holds_a_run() else ""


def lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        # Not flock, which forked loader workers would inherit and keep after a SIGKILL.
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
