"""Try a plan out before anything is written: a training step and a prediction."""

import copy
import dataclasses
import traceback
from typing import Any

import torch
from detectron2.data import DatasetCatalog
from detectron2.utils.events import EventStorage

from ..config import default_config, derived, flatten
from ..data.mapper import Mapper
from ..errors import Diverged, UserError
from ..evaluation import build_evaluator
from ..logs import muted
from ..plan.decide import Plan
from .loop import Trainer

#: Checked by the time of a trial, or without a part in it.
INNOCENT = ("DATASETS.", "OUTPUT_DIR", "MODEL.WEIGHTS", "MODEL.DEVICE", "SEED", "SOLVER.MAX_ITER")


def rehearse(plan: Plan, given: dict[str, Any]) -> None:
    """A failure that undoing the user's keys cures is a mistake. Any other is a bug."""
    try:
        trial(plan, {})
    except Exception as error:
        if isinstance(error, UserError) and not isinstance(error, Diverged):
            raise
        now, defaults = dict(flatten(plan.cfg)), dict(flatten(default_config()))
        undone = {k: defaults.get(k) if v is None else v for k, v in reversed(given.items())}
        undone = {k: v for k, v in undone.items() if v != now[k] and not k.startswith(INNOCENT)}
        cause, trace = f"{type(error).__name__}: {error}", traceback.format_exc()
        # A switch can cure a fault too, by leaving its part out. So keys that the error names lead.
        likely = sorted(undone, key=lambda key: -evidence(key, now[key], cause, trace))
        for keys in [*([key] for key in likely), [k for k in likely if ".RESNETS." not in k]]:
            try:
                trial(plan, {key: undone[key] for key in keys})
            except Exception:
                continue
            values = ", ".join(f"{key} {now[key]!r}" for key in keys)
            raise UserError(f"A trial step fails with {values}. {cause[:500]}") from error
        raise


def evidence(key: str, value: Any, cause: str, trace: str) -> int:
    named = isinstance(value, str) and value and value in cause
    return 4 * bool(named) + 2 * (key.rpartition(".")[2].lower() in trace.lower()) - (value is True)


@muted()
def trial(plan: Plan, changes: dict[str, Any]) -> None:
    cfg = derived(plan.cfg, changes | {"DATALOADER.NUM_WORKERS": 0, "TEST.PRECISE_BN.NUM_ITER": 1})
    # The optimizer would share its moments with the checkpoint.
    trainer = Trainer(dataclasses.replace(plan, cfg=cfg, checkpoint=copy.deepcopy(plan.checkpoint)))
    with trainer.data.stream("training") as trainer.batches, EventStorage() as trainer.storage:
        trainer.run_step()
    model, mapper = trainer.model.eval(), Mapper(cfg, False)
    with torch.no_grad():
        for name in cfg.DATASETS.TEST:
            batch = [mapper(DatasetCatalog.get(name)[0])]
            build_evaluator(cfg, name).process(batch, model(batch))
        if not cfg.DATASETS.TEST:
            model([mapper(trainer.data.records[0])])
