"""Rep-Adapter in the user's own Detectron2 script. See docs/detectron2.md."""

import itertools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data import build_detection_train_loader
from detectron2.engine import HookBase, PeriodicCheckpointer
from detectron2.modeling import build_model
from detectron2.utils import comm
from fvcore.nn.precise_bn import get_bn_modules

from .config import derived, thawed
from .engine.calibration import recalibrate
from .engine.isolation import isolated
from .export.merged import write_merged
from .files import serialised, write_atomically
from .methods import CannotMerge
from .modeling.builders import find_resnet
from .modeling.detector import backbone_input
from .plan.theirs import config_of, plan_start, warn_of_ignored_keys
from .pretrained import load_weights
from .ranks import all_gather
from .runs.checkpoint import probe_image

# Under Detectron2's name, so that its messages reach the log that the user has set up.
their_log = logging.getLogger("detectron2.repadapter")


@isolated()
def with_pretrained(cfg: CfgNode) -> CfgNode:
    """A copy of `cfg` that starts a stock trainer from any weights that this package opens.

    They are converted into OUTPUT_DIR. The copy has their preprocessing, and its builder's twin.
    """
    planned, weights = plan_start(cfg)
    if weights:
        plain = {"MODEL.TRANSFER.METHOD": "finetune", "MODEL.DEVICE": "cpu"}
        model = build_model(derived(planned, plain))

        def images() -> Iterator[torch.Tensor]:
            batches = build_detection_train_loader(planned)
            for batch in itertools.islice(batches, max(cfg.TEST.PRECISE_BN.NUM_ITER, 1)):
                yield backbone_input(model, [x["image"] for x in batch])

        fresh = load_weights(model, weights, planned, images, cfg.MODEL.TRANSFER.FILTER_NORM)
        layers = tuple({name.rpartition(".")[0] + "." for name in fresh})
        state = {
            key: value for key, value in model.state_dict().items() if not key.startswith(layers)
        }
        path = Path(cfg.OUTPUT_DIR, f"pretrained_{comm.get_rank()}.pth").absolute()
        write_atomically(path, serialised({"model": state}))
        planned = derived(planned, {"MODEL.WEIGHTS": str(path)})
    return planned if cfg.is_frozen() else thawed(planned)


class MergeHook(HookBase):
    """Recalibrates, merges and verifies at each checkpoint and at the end, into merged/.

    Args:
        period, output: by default those of the trainer's checkpoints.
        dataset: whose metadata names the classes; by default the first of DATASETS.TRAIN.
        batches: how many a recalibration takes; by default TEST.PRECISE_BN.NUM_ITER.
    """

    def __init__(
        self,
        period: int | None = None,
        output: str | Path | None = None,
        dataset: str | None = None,
        batches: int | None = None,
    ) -> None:
        self.period, self.output, self.dataset, self.batches = period, output, dataset, batches
        self.stream: Iterator[list[dict]] | None = None
        self.mergeable = True

    def before_train(self) -> None:
        trainer = self.trainer
        self.model: Any = getattr(trainer.model, "module", trainer.model)
        find_resnet(self.model)
        cfg = getattr(trainer, "cfg", None)
        self.configured = isinstance(cfg, CfgNode)
        self.cfg = config_of(self.model, cfg if self.configured else None, self.dataset)
        warn_of_ignored_keys(self.cfg)
        # Only the main rank has the checkpoints' hook.
        savers = [hook for hook in trainer._hooks if isinstance(hook, PeriodicCheckpointer)]
        theirs = all_gather([(each.period, each.checkpointer.save_dir) for each in savers])[0]
        period, folder = theirs[0] if theirs else (0, self.cfg.OUTPUT_DIR)
        self.period = period if self.period is None else self.period
        self.folder = Path(self.output or Path(folder, "merged"))

    def after_step(self) -> None:
        step = self.trainer.iter + 1
        if step != self.trainer.max_iter and not (self.period and step % self.period == 0):
            return
        if get_bn_modules(self.model):
            steps = self.cfg.TEST.PRECISE_BN.NUM_ITER if self.batches is None else self.batches
            recalibrate(self.model, self.training_batches(), steps)
        if self.mergeable and comm.is_main_process():
            try:
                with isolated():
                    error = write_merged(
                        self.model, self.cfg, probe_image(), self.folder, self.configured
                    )
                their_log.info(f"Wrote {self.folder}, whose features match to {error:.1e}.")
            except CannotMerge as reason:
                self.mergeable = False
                their_log.warning(f"{reason} This run writes no merged/.")

    def training_batches(self) -> Iterator[list[dict]]:
        trainer = self.trainer
        if not hasattr(trainer, "build_train_loader"):
            return trainer._data_loader_iter  # A second iterator would share its half-full batches.
        self.stream = self.stream or iter(trainer.build_train_loader(trainer.cfg))
        return self.stream

    def after_train(self) -> None:
        self.stream = None
