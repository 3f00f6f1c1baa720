"""Score the model every TEST.EVAL_PERIOD steps, keep the best, and stop when it stays the best."""

import dataclasses

from detectron2.evaluation import inference_context
from detectron2.utils import comm

from ...evaluation import score
from ...evaluation.outcome import Outcome
from ...evaluation.scores import headline
from ...evaluation.spotting import Spotter
from ...logs import logger
from ...ranks import all_gather
from ...runs.checkpoint import Checkpoint
from ...runs.folder import RunFolder
from .saving import AtCheckpoints


class Validation(AtCheckpoints):
    def __init__(self, folder: RunFolder, period: int, patience: int) -> None:
        self.folder, self.period, self.patience = folder, period, patience
        best = Checkpoint.load(folder.best) if folder.best.exists() else None
        self.best, self.best_step = (best.score, best.step) if best else (None, 0)
        #: The latest one, on the main rank.
        self.outcome: Outcome | None = None

    def use(self, checkpoint: Checkpoint) -> None:
        trainer = self.trainer
        if not trainer.is_due(checkpoint.step, self.period):
            return
        is_last = checkpoint.step == trainer.max_iter
        spot = Spotter(trainer.model, trainer.cfg)
        with inference_context(trainer.model):
            self.outcome = score(trainer.cfg, spot, self.folder.path, table=is_last)
        scores = self.outcome.scores if self.outcome else {}
        trainer.results["scores"] = scores
        for task, values in scores.items():
            named = {f"{task}/{name}": value for name, value in values.items()}
            trainer.storage.put_scalars(**named, smoothing_hint=False)
        # A threshold is a choice, which the test split must not make.
        if self.outcome and not self.outcome.dataset.endswith("_test"):
            threshold = trainer.results["threshold"] = self.outcome.threshold
            if checkpoint.threshold != threshold:
                checkpoint.threshold = threshold
                self.folder.add(checkpoint)
        if scores and (self.best is None or headline(scores) > self.best):
            self.best, self.best_step = headline(scores), checkpoint.step
            dataclasses.replace(checkpoint, score=self.best).save(self.folder.best)
        if checkpoint.step == self.best_step:  # Also on a resume, if merging was cut short.
            trainer.saved = dataclasses.replace(checkpoint, score=self.best)
        stale = bool(scores) and 0 < self.patience * self.period <= checkpoint.step - self.best_step
        if not is_last and all_gather(stale)[0]:
            logger.info(f"Stopping early: AP has not risen since step {self.best_step}.")
            trainer.max_iter = checkpoint.step
            if comm.is_main_process():
                self.folder.add(checkpoint, final=True)
