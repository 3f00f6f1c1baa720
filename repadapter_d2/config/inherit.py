"""With a trained model, its saved config is the base, and only the user's own keys apply."""

from detectron2.config import CfgNode

from .dependent_keys import follow_min_sizes
from .load import DATASET_SPECIFIC_KEYS, UserConfig, is_same_path
from .nodes import flatten, get_key, mutable_copy, set_key

#: A packaged config's file name states these, so naming another file counts as setting them.
KEYS_IN_CONFIG_NAMES = (
    "MODEL.META_ARCHITECTURE",
    "MODEL.ROI_HEADS.NAME",
    "MODEL.MASK_ON",
    "MODEL.KEYPOINT_ON",
    "MODEL.RESNETS.DEPTH",
)
DATA_LOCATION_KEYS = ("DATASETS.DIR", "DATASETS.TRAIN", "DATASETS.TEST", *DATASET_SPECIFIC_KEYS)


def inherit_saved_config(user: UserConfig, saved: CfgNode) -> CfgNode:
    """Return the saved config with the values that the user set, since packaged recipes change."""
    cfg = mutable_copy(user.cfg)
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
    cfg.freeze()
    return cfg


def is_same_dataset_folder(cfg: CfgNode, saved: CfgNode) -> bool:
    folders = cfg.DATASETS.DIR, saved.DATASETS.DIR
    return all(folders) and is_same_path(*folders)


def is_same_data(cfg: CfgNode, saved: CfgNode) -> bool:
    """Return whether both configs name the same dataset folders, in the same order."""
    first, second = ([keys.DIR, *keys.EXTRA_DIRS] for keys in (cfg.DATASETS, saved.DATASETS))
    same_count = len(first) == len(second)
    return same_count and all(second) and all(map(is_same_path, map(str, first), second))
