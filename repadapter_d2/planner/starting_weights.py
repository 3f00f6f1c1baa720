"""Open the weights that a new run starts from, and fit the config to them."""

from detectron2.config import CfgNode

from ..config.nodes import set_key
from ..pretrained.backbone import check_backbone
from ..pretrained.preprocessing import resolve_preprocessing
from ..pretrained.weights import Weights
from ..runs.load import ModelFile, pretrained_weights, read_model_file
from ..utils.logs import logger


def open_starting_weights(cfg: CfgNode, file: ModelFile | None = None) -> Weights | None:
    """Return the content of MODEL.WEIGHTS. Pass `file` if it is already read."""
    if not cfg.MODEL.WEIGHTS:
        logger.warning("MODEL.WEIGHTS is empty, so the backbone starts at random.")
        return None
    return pretrained_weights(file or read_model_file(cfg.MODEL.WEIGHTS), cfg)


def apply_weights(cfg: CfgNode, weights: Weights | None) -> None:
    """Refuse weights of another ResNet than the config's, and set their preprocessing keys."""
    if weights:
        check_backbone(weights, cfg)
    for key, value in resolve_preprocessing(cfg, weights).items():
        set_key(cfg, key, value)
