"""Work out the config and the data for scoring a model that is already trained."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from detectron2.config import CfgNode

from ..config.load import UserConfig
from ..config.nodes import mutable_copy, set_key
from ..config.validate import check_ranges
from ..data.catalog import load_datasets
from ..pretrained.weights import Weights
from ..runs.checkpoint import Checkpoint
from ..runs.load import load_model, pretrained_weights, read_model_file
from ..runs.merging import PLAIN_RESNET
from ..runs.trained_model import TrainedModel, deployed_threshold
from ..utils.errors import UserError
from .datasets import apply_datasets
from .machine import apply_machine
from .resume import compare_with_saved, inherit_saved_config, is_same_dataset_folder
from .starting_weights import apply_weights

#: For each key, the tensor that shows its value, and that tensor's length if the key is True.
CLASS_AGNOSTIC_KEYS = {
    "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": ("roi_heads.box_predictor.bbox_pred.bias", 4),
    "MODEL.ROI_MASK_HEAD.CLS_AGNOSTIC_MASK": ("roi_heads.mask_head.predictor.bias", 1),
}
#: A stored model's backbone is built as it was trained, whatever the user's config says.
BACKBONE_PREFIXES = ("MODEL.TRANSFER.", "MODEL.RESNETS.", "MODEL.BACKBONE.")


@dataclass(frozen=True)
class EvalSetup:
    #: Frozen. Its DATASETS.TEST names the checked data, which is in Detectron2's catalog.
    cfg: CfgNode
    #: One of this package's models, or the weights of any other Detectron2 detector.
    model: TrainedModel | Weights
    #: The weights file that was read.
    path: Path

    @property
    def threshold(self) -> float:
        """The confidence threshold that the model is deployed with."""
        tuned = self.model.threshold if isinstance(self.model, TrainedModel) else None
        return deployed_threshold(self.cfg, tuned)


def plan_evaluation(user: UserConfig, source: str | Path) -> EvalSetup:
    """Open `source`, apply the user's keys over its config, and load the data to score."""
    cfg = mutable_copy(user.cfg)
    check_ranges(cfg)
    file = read_model_file(source)
    model: TrainedModel | Weights
    if file.has_config:
        model = load_model(file, cfg.MODEL.DEVICE, cfg.DATASETS.DIR)
        is_new_folder = bool(cfg.DATASETS.DIR) and not is_same_dataset_folder(cfg, model.cfg)
        apply_trained_config(cfg, model.cfg, user)
    else:
        model = pretrained_weights(file, cfg)
        is_new_folder = bool(cfg.DATASETS.DIR)
        apply_detector_weights(cfg, model, user)
    cfg.MODEL.WEIGHTS = str(file.path)
    apply_machine(cfg)
    apply_datasets(cfg, load_datasets(cfg, training=False, is_new_folder=is_new_folder))
    if isinstance(model, Checkpoint):
        compare_with_saved(cfg, model.cfg, prefixes=("MODEL.", "INPUT."))
    cfg.freeze()
    return EvalSetup(cfg, model, file.path)


def apply_trained_config(cfg: CfgNode, saved: CfgNode, user: UserConfig) -> None:
    """Take the saved value of each key that the user did not set, and of the backbone's keys."""
    keys = {key for key in user.overridden_keys if not key.startswith(BACKBONE_PREFIXES)}
    keys.add("DATASETS.EVAL_SPLIT")  # A test split is scored only when that is asked for.
    inherit_saved_config(cfg, saved, dataclasses.replace(user, overridden_keys=frozenset(keys)))


def apply_detector_weights(cfg: CfgNode, weights: Weights, user: UserConfig) -> None:
    """Set the keys that the weights of another Detectron2 detector show."""
    if not weights.heads:
        raise UserError(f"{weights.path} holds only a backbone. Score a checkpoint or a merged/.")
    for key, value in PLAIN_RESNET.items():
        set_key(cfg, key, value)
    for key, (tensor, length) in CLASS_AGNOSTIC_KEYS.items():
        if tensor in weights.heads and key not in user.overridden_keys:
            set_key(cfg, key, len(weights.heads[tensor]) == length)
    cfg.DATASETS.CLASSES = weights.classes or cfg.DATASETS.CLASSES
    apply_weights(cfg, weights)
