"""With a trained model, its saved config is the base, and only what the user set applies."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils import comm

from ..config import as_builtins, assign, flatten
from ..errors import UserError
from ..logs import logger, muted
from ..pretrained.origin import CONFIG_KEYS
from ..ranks import all_gather
from ..runs.checkpoint import Checkpoint
from ..runs.folder import RunFolder
from .machine import scale_to_devices
from .request import OF_ONE_DATASET

#: A resumed run is the same model, so keys that start like these may not change.
FIXED = (
    *CONFIG_KEYS.values(),
    *(
        "MODEL.TRANSFER.",
        "MODEL.RESNETS.",
        "MODEL.BACKBONE.",
        "MODEL.FPN.",
        "MODEL.MASK_ON",
        "MODEL.KEYPOINT_ON",
    ),
    *("MODEL.META_ARCHITECTURE", "MODEL.ROI_HEADS.NAME", "SOLVER.OPTIMIZER"),
)
#: These change nothing that is learned.
FREE = (
    *("OUTPUT_DIR", "MODEL.DEVICE", "MODEL.WEIGHTS", "MODEL.TRANSFER.REP_ADAPTER.FUSE"),
    *("SOLVER.CHECKPOINT_PERIOD", "SOLVER.KEEP_CHECKPOINTS", "TEST.EVAL_PERIOD"),
    *("DATALOADER.NUM_WORKERS", "MODEL.CPU_KERNELS", "SOLVER.PATIENCE", "DATASETS.DIGEST"),
)
#: A packaged config's name states these, so to choose another file is to change them.
NAMED = (
    "MODEL.META_ARCHITECTURE",
    "MODEL.ROI_HEADS.NAME",
    "MODEL.MASK_ON",
    "MODEL.KEYPOINT_ON",
    "MODEL.RESNETS.DEPTH",
)
WHERE_DATA_IS = ("DATASETS.DIR", "DATASETS.TRAIN", "DATASETS.TEST", *OF_ONE_DATASET)
SYNCED = ("SyncBN", "nnSyncBN", "naiveSyncBN_N")


def checkpoint_to_resume(folder: RunFolder, resume: bool) -> Checkpoint | None:
    if any(all_gather(folder.holds_a_run())) and not resume:
        raise UserError(
            f"{folder.path} holds a run. Add --resume to go on with it, or set another OUTPUT_DIR."
        )
    path = folder.last_checkpoint()
    if len(set(all_gather(path and path.name))) > 1:
        raise UserError(f"To resume, every machine must see the same {folder.path}.")
    if path is None:
        if resume:
            logger.info(f"{folder.path} holds no checkpoint, so the run starts from the beginning.")
        return None
    checkpoint = Checkpoint.load(path)
    logger.info(f"Resuming from {path.name}, after step {checkpoint.step}.")
    return checkpoint


def continue_from(resumed: Checkpoint, cfg: CfgNode, given: Collection[str]) -> None:
    """Lay the user's keys over the run's, with both schedules scaled to today's devices."""
    saved, scales = resumed.cfg.clone(), cfg.SOLVER.REFERENCE_WORLD_SIZE
    before = saved.SOLVER.REFERENCE_WORLD_SIZE
    if scales:
        scale_to_devices(cfg)
    if before and (scales or "SOLVER.REFERENCE_WORLD_SIZE" not in given):
        with muted():
            scale_to_devices(saved)
        resumed.step = round(resumed.step * before / comm.get_world_size())
    inherit(cfg, saved, given)


def inherit(cfg: CfgNode, saved: CfgNode, given: Collection[str]) -> None:
    """Replace each value that a recipe gave with the saved one, since recipes change."""
    data, solver = cfg.DATASETS, cfg.SOLVER
    kept = {*given, "OUTPUT_DIR", "MODEL.DEVICE"}
    if vars(cfg)["named"]:
        kept |= set(NAMED)
    same_folder = data.DIR and str(Path(data.DIR).expanduser().resolve()) == saved.DATASETS.DIR
    if (data.DIR or data.TRAIN or data.TRAIN_ANNOTATIONS) and not same_folder:
        kept |= set(WHERE_DATA_IS)
    length = ("EPOCHS", "MIN_ITER")
    if any(f"SOLVER.{key}" in given and solver[key] != saved.SOLVER[key] for key in length):
        kept.add("SOLVER.MAX_ITER")
    elif solver.MAX_ITER == 0:  # It was resolved when the run began, maybe by --minutes.
        kept.discard("SOLVER.MAX_ITER")
    if cfg.SEED < 0:
        kept.discard("SEED")
    for key, value in flatten(saved.clone()):
        if key not in kept or key in ("DATASETS.CLASSES", "DATASETS.DIGEST"):
            assign(cfg, key, value)


def compare_with_saved(cfg: CfgNode, saved: CfgNode, only: tuple[str, ...] = ("",)) -> None:
    """Refuse a change of model, and report other changes, among keys that start like `only`."""
    before, now = (dict(flatten(as_builtins(node))) for node in (saved, cfg))
    if cfg.DATASETS.DIR:  # The names of its splits are made up, and vary between releases.
        del before["DATASETS.TRAIN"], before["DATASETS.TEST"]
    changed = {
        key: f"{key}: {value!r} -> {now[key]!r}"
        for key, value in before.items()
        if differs(value, now[key]) and key.startswith(only) and not key.startswith(FREE)
    }
    if refused := [text for key, text in changed.items() if key.startswith(FIXED)]:
        head = "The checkpoint is of another model. Use its run's config.yaml, or undo:"
        raise UserError("\n  ".join([head, *refused]))
    if changed:
        head = "The config differs from the run's, and the new values apply:"
        logger.warning("\n  ".join([head, *changed.values()]))


def differs(before: Any, now: Any) -> bool:
    # Format 1 saved the CPU's substitute for SyncBN under its own name.
    return before != now and not (before in SYNCED and now in SYNCED)
