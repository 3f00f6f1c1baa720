"""A progress bar, metrics.json and TensorBoard every 20 steps, and a log line every minute."""

import contextlib
import importlib.util
import sys
import time
from datetime import timedelta
from pathlib import Path

from detectron2.engine import HookBase
from detectron2.utils.events import JSONWriter, TensorboardXWriter
from tqdm import tqdm

from ...files import writing
from ...logs import logger


class Progress(HookBase):
    def __init__(self, metrics: Path) -> None:
        self.path, self.writers = metrics, [JSONWriter(str(metrics))]
        if importlib.util.find_spec("tensorboard"):
            self.writers.append(TensorboardXWriter(str(metrics.with_name("tensorboard"))))
        self.printed, self.closing = -float("inf"), contextlib.ExitStack()
        for writer in self.writers:
            self.closing.callback(writer.close)

    def before_train(self) -> None:
        self.write()  # A resumed run may have validated already.
        steps = {"initial": self.trainer.start_iter, "total": self.trainer.max_iter}
        interval = 0.2 if sys.stderr.isatty() else 5  # A job's log keeps every redraw.
        self.bar = tqdm(desc="Training", unit="step", mininterval=interval, leave=False, **steps)
        self.closing.enter_context(self.bar)

    def write(self) -> None:
        with writing(self.path):
            for writer in self.writers:
                writer.write()

    def after_step(self) -> None:
        trainer, storage = self.trainer, self.trainer.storage
        step, total = trainer.iter + 1, trainer.max_iter
        loss = f"loss {storage.history('total_loss').median(20):.3f}"
        self.bar.total = total
        self.bar.set_postfix_str(loss, refresh=False)
        self.bar.update()
        if step % 20 == 0 or trainer.saved:
            self.write()
        if time.monotonic() - self.printed >= 60 and step < total:
            self.printed = time.monotonic()
            pace = storage.history("time").avg(100)
            logger.info(
                f"step {step}/{total}  {loss}  rate {storage.history('lr').latest():.2g}  "
                f"{pace:.2f} s/step  ETA {timedelta(seconds=round(pace * (total - step)))}"
            )

    def after_train(self) -> None:
        with writing(self.path):
            self.closing.close()
