"""Plans for a model that is already trained: to score, recalibrate or export it."""

from pathlib import Path

from detectron2.config import CfgNode
from detectron2.utils import comm

from .. import pretrained
from ..config import assign, class_count, default_config, derived, flatten, thawed
from ..data import prepare_data
from ..errors import UserError
from ..modeling.builders import twin
from ..runs.checkpoint import Checkpoint
from ..runs.folder import RunFolder
from ..runs.opening import PLAIN, Stored
from .decide import Plan
from .machine import fit_to_machine
from .ranges import check_ranges
from .request import UNDECIDED, given_keys, load_config
from .resuming import compare_with_saved, inherit

#: The tensor that shows each key's value in a detector's weights, and its length if that is True.
CLASS_AGNOSTIC = {
    "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": ("roi_heads.box_predictor.bbox_pred.bias", 4),
    "MODEL.ROI_MASK_HEAD.CLS_AGNOSTIC_MASK": ("roi_heads.mask_head.predictor.bias", 1),
}


def plan_scoring(request: CfgNode, source: str = "") -> Plan:
    """To score `source`, else the last checkpoint in OUTPUT_DIR, else MODEL.WEIGHTS."""
    cfg, given = thawed(request), given_keys(request)
    check_ranges(cfg)
    source = source or str(RunFolder(cfg.OUTPUT_DIR).last_checkpoint() or cfg.MODEL.WEIGHTS)
    if not source:
        raise UserError(f"Nothing to score: no checkpoint in {cfg.OUTPUT_DIR}, no MODEL.WEIGHTS.")
    stored = Stored(source)
    checkpoint = stored.model() if stored.is_ours else None
    # The share of a folder that a run held out means nothing for another folder.
    folder = cfg.DATASETS.DIR and str(Path(cfg.DATASETS.DIR).expanduser().resolve())
    own = checkpoint and checkpoint.cfg.DATASETS.DIR
    is_new = bool(folder) and folder != own
    weights = None
    if checkpoint:
        # The weights dictate the backbone.
        fixed = ("MODEL.TRANSFER.", "MODEL.RESNETS.", "MODEL.BACKBONE.")
        kept = {key for key in given if not key.startswith(fixed)}
        inherit(cfg, checkpoint.cfg, kept)
    else:
        weights = stored.weights(cfg)
        if not weights.heads:
            raise UserError(f"{source} holds only a backbone. Score a checkpoint or a merged/.")
        for key, value in PLAIN.items():
            assign(cfg, key, value)
        for key, (layer, rows) in CLASS_AGNOSTIC.items():
            if layer in weights.heads and key not in given:
                assign(cfg, key, len(weights.heads[layer]) == rows)
        cfg.DATASETS.CLASSES = weights.classes or cfg.DATASETS.CLASSES
        pretrained.set_preprocessing(cfg, weights)
    cfg.MODEL.WEIGHTS = source
    fit_to_machine(cfg)
    prepare_data(cfg, training=False, whole=is_new)
    if checkpoint and stored.is_checkpoint:
        compare_with_saved(cfg, checkpoint.cfg, only=("MODEL.", "INPUT."))
    cfg.freeze()
    return Plan(cfg, checkpoint, weights)


def plan_recalibration(checkpoint: Checkpoint, data: CfgNode | None) -> CfgNode:
    """A run's config with its training data ready. `data` says where that is, if it has moved."""
    cfg = thawed(checkpoint.cfg)
    if data is not None and data.DIR and not Path(cfg.DATASETS.DIR).is_dir():
        cfg.DATASETS = thawed(data)
    cfg.SOLVER.IMS_PER_BATCH = (
        cfg.SOLVER.IMS_PER_BATCH // checkpoint.devices * comm.get_world_size()
    )
    prepare_data(cfg)
    cfg.freeze()
    return cfg


def another_trainers_config(file: str | Path) -> CfgNode:
    """As a stock `DefaultTrainer` read it, which takes no preprocessing from the weights."""
    cfg = load_config(file)
    now, defaults = dict(flatten(cfg)), dict(flatten(default_config()))
    changes = {key: defaults[key] for key in UNDECIDED if now[key] is None}
    changes["DATASETS.CLASSES"] = [str(index) for index in range(class_count(cfg))]
    return derived(cfg, changes | {"MODEL.BACKBONE.NAME": twin(cfg.MODEL.BACKBONE.NAME)})
