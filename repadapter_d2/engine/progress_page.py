"""Keep report.html up to date while the model trains."""

from time import monotonic

from detectron2.engine import HookBase

from ..evaluation.report import TrainingProgress, write_training_page
from ..runs.folder import RunFolder
from .trainer import LOG_PERIOD, Trainer

SECONDS_BETWEEN_PAGES = 30


def training_progress(
    trainer: Trainer, folder: RunFolder, step: int, seconds_left: float | None = None
) -> TrainingProgress:
    return TrainingProgress(folder.path, trainer.cfg, folder.read_metrics(), step, seconds_left)


class ProgressPageHook(HookBase):
    """Rewrites the page after each checkpoint, and now and then between. It reads metrics.json."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.last_written = folder, -float("inf")

    def before_train(self) -> None:
        self.started = monotonic()

    def after_step(self) -> None:
        trainer, step, now = self.trainer, self.trainer.iter + 1, monotonic()
        is_stale = step % LOG_PERIOD == 0 and now - self.last_written >= SECONDS_BETWEEN_PAGES
        if step < trainer.max_iter and (is_stale or trainer.checkpoint_is_due(step)):
            # By the wall clock, so that validations count too.
            seconds_per_step = (now - self.started) / (step - trainer.start_iter)
            seconds_left = seconds_per_step * (trainer.max_iter - step)
            write_training_page(training_progress(trainer, self.folder, step, seconds_left))
            self.last_written = now

    def after_train(self) -> None:
        trainer, step = self.trainer, self.trainer.iter + 1
        if trainer.stopping and step < trainer.max_iter:
            write_training_page(training_progress(trainer, self.folder, step))
