"""Recalibrate and save. The hooks that use a checkpoint come later, so their failure loses none."""

import dataclasses
import signal

from detectron2.engine import HookBase
from detectron2.utils import comm

from ...errors import Interrupted
from ...runs.checkpoint import Checkpoint
from ...runs.folder import RunFolder


class Saving(HookBase):
    def __init__(self, folder: RunFolder, periods: tuple[int, ...]) -> None:
        self.folder, self.periods = folder, periods

    def before_train(self) -> None:
        """Finish the work on the resumed checkpoint, which a stop may have cut short."""
        trainer, resumed = self.trainer, self.trainer.saved
        if resumed:
            trainer.storage.iter = resumed.step - 1
            trainer.saved = dataclasses.replace(resumed, cfg=trainer.cfg)
            if self.is_due(resumed.step) and not resumed.calibrated:
                self.save(trainer.checkpoint(resumed.step, calibrate=True))
            elif resumed.step == trainer.max_iter:
                self.save(trainer.saved)

    def after_step(self) -> None:
        trainer, step = self.trainer, self.trainer.iter + 1
        if trainer.stopping and step < trainer.max_iter:
            # Without recalibrating or merging, since a cluster allows only seconds.
            self.save(trainer.checkpoint(step, calibrate=False))
            comm.synchronize()
            message = f"Stopped and saved at step {step}."
            raise Interrupted(message, trainer.signal_received or signal.SIGTERM)
        if self.is_due(step):
            self.save(trainer.checkpoint(step, calibrate=True))

    def is_due(self, step: int) -> bool:
        return any(self.trainer.is_due(step, period) for period in self.periods)

    def save(self, checkpoint: Checkpoint) -> None:
        self.trainer.saved = checkpoint
        if comm.is_main_process():
            self.folder.add(checkpoint)


class AtCheckpoints(HookBase):
    """A hook that uses each recalibrated checkpoint, the resumed one included."""

    def use(self, checkpoint: Checkpoint) -> None:
        raise NotImplementedError

    def after_step(self) -> None:
        if self.trainer.saved and self.trainer.saved.calibrated:
            self.use(self.trainer.saved)

    def before_train(self) -> None:
        self.after_step()
