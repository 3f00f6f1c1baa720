"""Score the model every TEST.EVAL_PERIOD steps, and keep the best."""

import dataclasses

from ...evaluation import score
from ...evaluation.scores import headline
from ...runs.checkpoint import Checkpoint
from ...runs.folder import RunFolder
from .saving import AtCheckpoints


class Validation(AtCheckpoints):
    def __init__(self, folder: RunFolder, period: int) -> None:
        self.folder, self.period = folder, period
        self.best = Checkpoint.load(folder.best).score if folder.best.exists() else None

    def use(self, checkpoint: Checkpoint) -> None:
        trainer = self.trainer
        if not trainer.is_due(checkpoint.step, self.period):
            return
        is_last = checkpoint.step == trainer.max_iter
        scores = score(trainer.cfg, trainer.model, self.folder.path, table=is_last)
        trainer.results["scores"] = scores
        for task, values in scores.items():
            named = {f"{task}/{name}": value for name, value in values.items()}
            trainer.storage.put_scalars(**named, smoothing_hint=False)
        if scores and (self.best is None or headline(scores) > self.best):
            self.best = headline(scores)
            dataclasses.replace(checkpoint, score=self.best).save(self.folder.best)
