"""Change a run's length when the machine's speed changes, so that it ends by its deadline."""

import statistics
from time import monotonic

from detectron2.engine import HookBase
from detectron2.utils import comm

from ..config.phases import Length, length_history, with_changed_length
from ..planner.deadline import Deadline
from ..runs.folder import RunFolder
from ..utils.comm import from_main_rank
from ..utils.files import write_atomically
from ..utils.logs import logger

#: How often in a run the speed is checked.
CHECKS = 20
#: The fraction of the frozen phase by which it is settled whether the second one runs. The loader's
#: workers must not yet have made its first batches.
DECISION_POINT = 0.8
#: The terminal hears of a length that differs by this fraction from the last one that it was told.
LARGE_CHANGE = 0.25


class TimeBudgetHook(HookBase):
    """Keeps to the deadline, and records each change of length in SOLVER.LENGTHS.

    A run from that config replays the changes, and so has the same learning rate at every step.
    """

    def __init__(self, folder: RunFolder, deadline: Deadline | None) -> None:
        self.folder, self.deadline = folder, deadline
        self.step_seconds: list[float] = []

    def before_train(self) -> None:
        trainer = self.trainer
        self.lengths = length_history(trainer.cfg)
        #: The length that the learning rate scheduler was built for.
        self.scheduled = self.lengths[-1]
        self.announced_steps = trainer.max_iter
        self.period = max((trainer.max_iter - trainer.start_iter) // CHECKS, 5)

    def before_step(self) -> None:
        trainer, step = self.trainer, self.trainer.iter
        steps_here = step - trainer.start_iter
        is_warmed_up = steps_here >= max(2 * self.period, trainer.cfg.SOLVER.WARMUP_ITERS)
        if self.deadline and is_warmed_up and steps_here % self.period == 0:
            self.fit_length_to(self.deadline, step)
        length = next(each for each in reversed(self.lengths) if each.step <= step)
        if length != self.scheduled:
            trainer.solver.reschedule(length.applied_to(trainer.cfg), step)
            self.scheduled = length
        self.step_started = monotonic()

    def after_step(self) -> None:
        self.step_seconds.append(monotonic() - self.step_started)

    def fit_length_to(self, deadline: Deadline, step: int) -> None:
        """Change the run's length if, at the recent speed, it would end too early or too late."""
        solver, recent = self.trainer.cfg.SOLVER, self.step_seconds[-2 * self.period :]
        steps, switch = solver.MAX_ITER, solver.FROZEN_ITERS
        slowdown, now = deadline.slowdown(step, recent), monotonic()
        shortest, length, longest = from_main_rank(deadline.lengths(step, slowdown, now))
        stays_frozen = solver.AUTO_PHASES and switch >= steps

        if deadline.min_steps and step < switch:
            # The length changes nothing yet. All that is open is whether the second phase runs.
            decision = DECISION_POINT * switch
            needed = deadline.min_steps if step + self.period > decision else switch
            if step > decision or longest >= needed:
                return
            logger.info("Too little time is left to adapt the ResNet, so it stays frozen.")
            self.deadline, stays_frozen = deadline.without_second_phase(), True
            _, length, _ = from_main_rank(self.deadline.lengths(step, slowdown, now))
        elif shortest <= steps <= longest:
            return

        assert self.deadline
        # Even a run that is out of time needs some steps at a falling learning rate.
        length = max(length, min(steps, step + self.period), self.deadline.min_steps)
        changed = Length(step, length, length if stays_frozen else switch)
        if changed != Length(step, steps, switch):
            self.change_length(changed, statistics.mean(recent))

    def change_length(self, length: Length, step_seconds: float) -> None:
        trainer, steps, before = self.trainer, length.max_iter, self.announced_steps
        message = (
            f"At {step_seconds:.2f} s a step, the run trains for {steps} steps, not {before}, to "
            "finish on time."
        )
        if abs(steps - before) >= LARGE_CHANGE * (before - trainer.start_iter):
            logger.info(message)
            self.announced_steps = steps
        else:
            logger.debug(message)
        trainer.follow(with_changed_length(trainer.cfg, length))
        self.lengths = length_history(trainer.cfg)
        if comm.is_main_process():
            write_atomically(self.folder.config, trainer.cfg.dump(allow_unicode=True))
