"""What happens between steps: progress, checkpoints, merging, validation and stopping."""

import dataclasses
import logging
import signal
import time
from datetime import timedelta
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.utils import comm
from detectron2.utils.events import JSONWriter

from ..export import write_merged
from ..files import writing
from ..methods import CannotMerge
from .checkpoints import Checkpoint, RunFolder
from .loader import STOP_SIGNALS
from .scoring import headline, score

logger = logging.getLogger(__name__)


class Interrupted(Exception):
    """A signal stopped the job. Its arguments: message, signal."""


def is_due(cfg: CfgNode, step: int, period: int) -> bool:
    return step == cfg.SOLVER.MAX_ITER or (period > 0 and step % period == 0)


class StopSignals(HookBase):
    """Ctrl-C and SIGTERM let the step finish. A second Ctrl-C aborts."""

    def before_train(self) -> None:
        self.before = {number: signal.signal(number, self.receive) for number in STOP_SIGNALS}

    def receive(self, number: int, _: Any) -> None:
        self.trainer.signal_received = number
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)

    def after_train(self) -> None:
        for number, handler in self.before.items():
            signal.signal(number, handler)


class Progress(HookBase):
    """Writes metrics.json every 20 steps, and a console line every 10 seconds."""

    def __init__(self, folder: RunFolder) -> None:
        self.path, self.writer = folder.metrics, JSONWriter(str(folder.metrics))
        self.printed = -float("inf")

    def before_train(self) -> None:
        self.write()  # A resumed run may have validated already.

    def write(self) -> None:
        with writing(self.path):
            self.writer.write()

    def after_step(self) -> None:
        trainer, storage = self.trainer, self.trainer.storage
        step, total = trainer.iter + 1, trainer.max_iter
        if step % 20 == 0 or is_due(trainer.cfg, step, trainer.cfg.TEST.EVAL_PERIOD):
            self.write()
        if time.monotonic() - self.printed >= 10 and step < total:
            self.printed = time.monotonic()
            pace = storage.history("time").avg(100)
            logger.info(
                f"step {step}/{total}  loss {storage.history('total_loss').median(20):.3f}  "
                f"rate {storage.history('lr').latest():.2g}  {pace:.2f} s/step  "
                f"ETA {timedelta(seconds=round(pace * (total - step)))}"
            )

    def after_train(self) -> None:
        with writing(self.path):
            self.writer.close()


class Milestones(HookBase):
    """At each checkpoint: recalibrate, save, merge, and validate when that is due.

    Saving comes first, so that a failure in the rest loses no training.
    """

    def __init__(self, folder: RunFolder, resumed: Checkpoint | None) -> None:
        self.folder, self.resumed = folder, resumed
        self.best = Checkpoint.load(folder.best).score if folder.best.exists() else None
        self.mergeable = True
        #: The latest results, on the main rank.
        self.merge_error: float | None = None
        self.scores: dict[str, dict[str, float]] = {}

    def before_train(self) -> None:
        """Finish the work on the resumed checkpoint, which a kill may have cut short."""
        checkpoint, self.resumed = self.resumed, None
        if checkpoint:
            trainer, checkpoint.cfg = self.trainer, self.trainer.cfg
            trainer.storage.iter = checkpoint.step - 1
            if checkpoint.step == trainer.max_iter:
                if not checkpoint.calibrated:
                    checkpoint = trainer.checkpoint(checkpoint.step, calibrate=True)
                self.save(checkpoint)
            if checkpoint.calibrated:
                self.use(checkpoint)

    def after_step(self) -> None:
        trainer, cfg = self.trainer, self.trainer.cfg
        step = trainer.iter + 1
        if trainer.stopping and step < trainer.max_iter:
            self.stop(step)
        periods = (cfg.SOLVER.CHECKPOINT_PERIOD, cfg.TEST.EVAL_PERIOD)
        if any(is_due(cfg, step, period) for period in periods):
            self.use(self.save(trainer.checkpoint(step, calibrate=True)))

    def save(self, checkpoint: Checkpoint) -> Checkpoint:
        if comm.is_main_process():
            self.folder.add(checkpoint)
        return checkpoint

    def use(self, checkpoint: Checkpoint) -> None:
        self.merge(checkpoint)
        if is_due(self.trainer.cfg, checkpoint.step, self.trainer.cfg.TEST.EVAL_PERIOD):
            self.validate(checkpoint)

    def stop(self, step: int) -> None:
        """Save without recalibrating or merging, since a cluster allows only seconds."""
        self.save(self.trainer.checkpoint(step, calibrate=False))
        comm.synchronize()
        message = f"Stopped and saved at step {step}."
        raise Interrupted(message, self.trainer.signal_received or signal.SIGTERM)

    def merge(self, checkpoint: Checkpoint) -> None:
        if self.mergeable and comm.is_main_process():
            try:
                self.merge_error = write_merged(
                    *checkpoint.detector(), checkpoint.image, self.folder.merged
                )
                logger.info(
                    f"Saved and merged step {checkpoint.step}: the stock model's features match "
                    f"to {self.merge_error:.1e} (relative)."
                )
            except CannotMerge as reason:
                self.mergeable = False
                logger.warning(f"{reason} This run writes no merged/.")

    def validate(self, checkpoint: Checkpoint) -> None:
        trainer = self.trainer
        self.scores = score(trainer.cfg, trainer.model, table=checkpoint.step == trainer.max_iter)
        for task, values in self.scores.items():
            named = {f"{task}/{name}": value for name, value in values.items()}
            trainer.storage.put_scalars(**named, smoothing_hint=False)
        if self.scores and (self.best is None or headline(self.scores) > self.best):
            self.best = headline(self.scores)
            dataclasses.replace(checkpoint, score=self.best).save(self.folder.best)
