"""Ctrl-C and SIGTERM let the step finish. A second Ctrl-C aborts."""

import signal
import threading
from typing import Any

from detectron2.engine import HookBase

from ...data.batches import STOP_SIGNALS


class StopSignals(HookBase):
    def __init__(self) -> None:
        self.before: dict[int, Any] = {}

    def before_train(self) -> None:
        if threading.current_thread() is threading.main_thread():  # No other gets signals.
            self.before = {number: signal.signal(number, self.receive) for number in STOP_SIGNALS}

    def receive(self, number: int, _: Any) -> None:
        self.trainer.signal_received = number
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)

    def after_train(self) -> None:
        for number, handler in self.before.items():
            signal.signal(number, handler)
