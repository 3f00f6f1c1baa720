"""Every config key that this package adds to Detectron2's."""

from detectron2.config import CfgNode, get_cfg


def add_keys(cfg: CfgNode) -> None:
    """Add the keys, and make the paper's choices the defaults of two stock ones."""
    # BN: batch statistics on each device. SyncBN, naiveSyncBN: pooled over devices.
    # FrozenBN: the pretrained statistics.
    cfg.MODEL.RESNETS.NORM = "BN"
    cfg.MODEL.BACKBONE.FREEZE_AT = 0

    # Which network to take from a MODEL.WEIGHTS file that holds several, such as "student".
    cfg.MODEL.WEIGHTS_KEY = ""

    data = cfg.DATASETS
    # A COCO or VOC folder, which `--data` sets. It takes the place of TRAIN and TEST.
    data.DIR = ""
    # Name a split's COCO JSON, VOC split list or folder of XML, and its image folder, where the
    # layout is not found by itself. Relative paths start at DIR.
    data.TRAIN_ANNOTATIONS = ""
    data.TRAIN_IMAGES = ""
    data.VAL_ANNOTATIONS = ""
    data.VAL_IMAGES = ""
    # The share of images held out when there is no validation split.
    data.HOLDOUT = 0.2
    # Train on this many images, drawn at random. 0: all.
    data.MAX_TRAIN_IMAGES = 0
    # Seeds those two draws. It is apart from SEED so that every run sees the same split.
    data.SPLIT_SEED = 0
    # The split of DIR that is scored: "val" or "test".
    data.EVAL_SPLIT = "val"
    # Class names in the order of the model's outputs. Filled from the data.
    data.CLASSES = []


def default_config() -> CfgNode:
    """Detectron2's defaults with this package's keys."""
    cfg = get_cfg()
    add_keys(cfg)
    return cfg
