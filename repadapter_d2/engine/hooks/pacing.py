"""Keep a run to its minutes when the machine's speed changes, in a way that its config repeats."""

from statistics import mean
from time import monotonic

from detectron2.engine import HookBase
from detectron2.utils import comm

from ...config import derived
from ...files import write_atomically
from ...logs import logger
from ...plan.budget import Deadline
from ...ranks import all_gather
from ...runs.folder import RunFolder

CHECKS = 20


class Pacing(HookBase):
    """Gives each step the rate of the schedule that held at that step: SOLVER.LENGTHS."""

    def __init__(self, folder: RunFolder, deadline: Deadline | None) -> None:
        self.folder, self.deadline = folder, deadline
        self.seconds: list[float] = []

    def before_train(self) -> None:
        solver = self.trainer.cfg.SOLVER
        self.scheduled, self.period = solver.MAX_ITER, max(solver.MAX_ITER // CHECKS, 5)
        # They are another run's if the user has since chosen a length.
        ours = solver.LENGTHS and solver.LENGTHS[-1][1] == solver.MAX_ITER
        self.lengths = list(solver.LENGTHS) if ours else [[0, solver.MAX_ITER]]

    def before_step(self) -> None:
        trainer, step = self.trainer, self.trainer.iter
        is_warm = step >= max(2 * self.period, trainer.cfg.SOLVER.WARMUP_ITERS)
        if self.deadline and is_warm and step % self.period == 0:
            self.refit(self.deadline, step)
        length = next(length for start, length in reversed(self.lengths) if start <= step)
        if length != self.scheduled:
            trainer.solver.reschedule(derived(trainer.cfg, {"SOLVER.MAX_ITER": length}), step)
            trainer.scheduler, self.scheduled = trainer.solver.scheduler, length
        self.started = monotonic()

    def after_step(self) -> None:
        self.seconds.append(monotonic() - self.started)

    def refit(self, deadline: Deadline, step: int) -> None:
        trainer, pace, now = self.trainer, mean(self.seconds[-2 * self.period :]), monotonic()
        least, best, most = all_gather(
            [deadline.length(step, pace, now + deadline.slack * sign) for sign in (1, 0, -1)]
        )[0]
        # Even a run that is out of time needs some steps at a falling rate.
        best = max(best, min(trainer.max_iter, step + self.period))
        if least <= trainer.max_iter <= most or best == trainer.max_iter:
            return
        logger.info(f"A step now takes {pace:.2f} s, so the run will have {best} to end in time.")
        self.lengths.append([step, best])
        changes = {"SOLVER.MAX_ITER": best, "SOLVER.LENGTHS": list(self.lengths)}
        trainer.cfg, trainer.max_iter = derived(trainer.cfg, changes), best
        if comm.is_main_process():
            write_atomically(self.folder.config, trainer.cfg.dump(allow_unicode=True))
