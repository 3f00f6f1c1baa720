"""With a trained model, its saved config is the base, and only the user's own keys apply."""

import dataclasses
from collections.abc import Collection
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils import comm

from ..config.defaults import PREPROCESSING_KEYS
from ..config.dependent_keys import follow_min_sizes
from ..config.load import DATASET_SPECIFIC_KEYS, UserConfig, is_same_path
from ..config.nodes import as_builtins, flatten, get_key, mutable_copy, set_key
from ..data.dataset_folder import names_a_folder
from ..runs.checkpoint import Checkpoint
from ..runs.folder import RunFolder
from ..utils.comm import all_gather, from_main_rank
from ..utils.errors import UserError
from ..utils.logs import logger, suppress_logs
from .machine import scale_to_devices

#: Keys that start like these define the model, so they cannot change.
FIXED_PREFIXES = (
    *PREPROCESSING_KEYS.values(),
    "MODEL.TRANSFER.",
    "MODEL.RESNETS.",
    "MODEL.BACKBONE.",
    "MODEL.FPN.",
    "MODEL.MASK_ON",
    "MODEL.KEYPOINT_ON",
    "MODEL.META_ARCHITECTURE",
    "MODEL.ROI_HEADS.NAME",
    "SOLVER.OPTIMIZER",
)
#: These change nothing that is learned, so a change is not reported.
UNREPORTED_PREFIXES = (
    "OUTPUT_DIR",
    "MODEL.DEVICE",
    "MODEL.WEIGHTS",
    "MODEL.CPU_KERNELS",
    "MODEL.TRANSFER.REP_ADAPTER.FUSE",
    "SOLVER.CHECKPOINT_PERIOD",
    "SOLVER.KEEP_CHECKPOINTS",
    "SOLVER.PATIENCE",
    "TEST.EVAL_PERIOD",
    "DATALOADER.NUM_WORKERS",
    "DATASETS.DIGEST",
    "DATASETS.CATEGORIES",
)
#: A packaged config's file name states these, so naming another file counts as setting them.
KEYS_IN_CONFIG_NAMES = (
    "MODEL.META_ARCHITECTURE",
    "MODEL.ROI_HEADS.NAME",
    "MODEL.MASK_ON",
    "MODEL.KEYPOINT_ON",
    "MODEL.RESNETS.DEPTH",
)
DATA_LOCATION_KEYS = ("DATASETS.DIR", "DATASETS.TRAIN", "DATASETS.TEST", *DATASET_SPECIFIC_KEYS)
SYNC_BN_NAMES = ("SyncBN", "nnSyncBN", "naiveSyncBN_N")


def checkpoint_to_resume(folder: RunFolder, resume: bool) -> Checkpoint | None:
    """Return the checkpoint to go on from, or None for a new run. Refuse to overwrite a run."""
    if names := max(all_gather(folder.files_of_others())):
        raise UserError(
            f"A run would overwrite {', '.join(names)} in {folder.path}. Choose another --output "
            "(OUTPUT_DIR)."
        )
    if any(all_gather(folder.holds_a_run())) and not resume:
        raise UserError(
            f"{folder.path} holds a run. Add --resume to go on with it, or choose another "
            "--output (OUTPUT_DIR)."
        )
    path = folder.last_checkpoint()
    if len(set(all_gather(path and path.name))) > 1:
        raise UserError(f"To resume, every machine must see the same {folder.path}.")
    if path is not None:
        checkpoint = Checkpoint.load(path)
        logger.info(f"Resuming from {path.name}, after step {checkpoint.step}.")
        return checkpoint
    if any(all_gather(folder.holds_results())):
        raise UserError(
            f"{folder.path} holds a trained model, but no checkpoint to resume from. To train it "
            f"further, use --weights {folder.path} with another --output."
        )
    if resume:
        logger.info(f"{folder.path} holds no checkpoint, so the run starts from the beginning.")
    return None


def require_best_checkpoint(folder: RunFolder) -> None:
    """Refuse to go on with a run whose best model is left only in merged_best/."""
    if from_main_rank(folder.merged_best.exists() and not folder.best.exists()):
        raise UserError(
            f"{folder.best} is missing, so going on could replace {folder.merged_best.name}/ with "
            f"a worse model. Move that folder away, or use --weights {folder.path} with another "
            "--output."
        )


def rescale_for_resume(
    cfg: CfgNode, checkpoint: Checkpoint, overridden_keys: Collection[str]
) -> Checkpoint:
    """Scale `cfg` to the current number of devices, and return the checkpoint scaled likewise."""
    user_scales = bool(cfg.SOLVER.REFERENCE_WORLD_SIZE)
    if user_scales:
        scale_to_devices(cfg)
    turned_off = not user_scales and "SOLVER.REFERENCE_WORLD_SIZE" in overridden_keys
    saved_devices = checkpoint.cfg.SOLVER.REFERENCE_WORLD_SIZE
    if not saved_devices or turned_off:
        return checkpoint
    saved = mutable_copy(checkpoint.cfg)
    with suppress_logs():
        scale_to_devices(saved)
    step = round(checkpoint.step * saved_devices / comm.get_world_size())
    return dataclasses.replace(checkpoint, cfg=saved, step=step)


def inherit_saved_config(cfg: CfgNode, saved: CfgNode, user: UserConfig) -> None:
    """Replace each value that the user did not set with the saved one, since recipes change."""
    kept = {*user.overridden_keys, "OUTPUT_DIR", "MODEL.DEVICE"}
    if user.has_config_file:
        kept.update(KEYS_IN_CONFIG_NAMES)
    data = cfg.DATASETS
    names_data = data.DIR or data.TRAIN or data.TRAIN_ANNOTATIONS
    if names_data and not is_same_dataset_folder(cfg, saved):
        kept.update(DATA_LOCATION_KEYS)
    changes_epochs = any(
        key in user.overridden_keys and get_key(cfg, key) != get_key(saved, key)
        for key in ("SOLVER.EPOCHS", "SOLVER.MIN_ITER")
    )
    if changes_epochs:
        kept.update(["SOLVER.MAX_ITER", "SOLVER.MIN_ITER"])
    elif cfg.SOLVER.MAX_ITER == 0:  # It was worked out when the run began, maybe from --minutes.
        kept.discard("SOLVER.MAX_ITER")
    if cfg.SEED < 0:
        kept.discard("SEED")
    kept -= {"DATASETS.CLASSES", "DATASETS.DIGEST"}

    for key, value in flatten(saved.clone()):
        if key not in kept:
            set_key(cfg, key, value)
    follow_min_sizes(cfg, saved, user.overridden_keys)


def is_same_dataset_folder(cfg: CfgNode, saved: CfgNode) -> bool:
    folders = cfg.DATASETS.DIR, saved.DATASETS.DIR
    return all(folders) and is_same_path(*folders)


def is_same_data(cfg: CfgNode, saved: CfgNode) -> bool:
    """Return whether both configs name the same dataset folders, in the same order."""
    first, second = ([keys.DIR, *keys.EXTRA_DIRS] for keys in (cfg.DATASETS, saved.DATASETS))
    same_count = len(first) == len(second)
    return same_count and all(second) and all(map(is_same_path, map(str, first), second))


def compare_with_saved(cfg: CfgNode, saved: CfgNode, prefixes: tuple[str, ...] = ("",)) -> None:
    """Refuse a change of model and warn of other changes, among the keys with these prefixes."""
    before, now = dict(flatten(as_builtins(saved))), dict(flatten(as_builtins(cfg)))
    if names_a_folder(cfg.DATASETS):  # The names of its splits are made up, and vary.
        del before["DATASETS.TRAIN"], before["DATASETS.TEST"]
    changes = {
        key: f"{key}: {value!r} -> {now[key]!r}"
        for key, value in before.items()
        if key.startswith(prefixes) and not key.startswith(UNREPORTED_PREFIXES)
        if not is_same_setting(value, now[key])
    }
    if refused := [line for key, line in changes.items() if key.startswith(FIXED_PREFIXES)]:
        heading = "The checkpoint is of another model. Use its run's config.yaml, or undo:"
        raise UserError("\n  ".join([heading, *refused]))
    if changes:
        heading = "The config differs from the run's, and the new values apply:"
        logger.warning("\n  ".join([heading, *changes.values()]))


def is_same_setting(before: Any, now: Any) -> bool:
    # Checkpoints of format 1 hold the name of the CPU's substitute for SyncBN.
    return before == now or (before in SYNC_BN_NAMES and now in SYNC_BN_NAMES)
