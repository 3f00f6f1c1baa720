"""Estimate how long a run still has to train, for the log and the report."""

from time import monotonic

from detectron2.engine import HookBase

from .time_budget import TimeBudgetHook

#: The machine's current speed is judged by this many steps.
RECENT_STEPS = 100


class TimeLeft(HookBase):
    """Estimates the time left from the plan's cost model, or else from the pace so far."""

    def __init__(self, budget: TimeBudgetHook) -> None:
        self.budget = budget

    def before_train(self) -> None:
        self.started = monotonic()

    def seconds(self) -> float:
        """Return the time from the step that has just ended to the end of the run."""
        trainer, done, deadline = self.trainer, self.trainer.iter + 1, self.budget.deadline
        if deadline is None:
            # By the wall clock, so that validations count too.
            seconds_per_step = (monotonic() - self.started) / (done - trainer.start_iter)
            return seconds_per_step * (trainer.max_iter - done)
        # Steps get faster once features are cached, and slower once the ResNet is adapted.
        recent = [
            seconds for seconds, _ in trainer.storage.history("time").values()[-RECENT_STEPS:]
        ]
        slowdown = deadline.slowdown(done, recent)
        return deadline.seconds_left(done, trainer.max_iter, slowdown)
