"""Score a model on the config's test sets."""

import logging
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import build_detection_test_loader
from detectron2.evaluation import inference_on_dataset
from detectron2.utils import comm
from tqdm import tqdm

from ..evaluation import build_evaluator, format_scores
from .loader import shielded

logger = logging.getLogger(__name__)


def score(cfg: CfgNode, model: Any, table: bool = True) -> dict[str, dict[str, float]]:
    """Log each set's scores. Returns the first set's on the main rank, and {} on the others."""
    everything = []
    for name in cfg.DATASETS.TEST:
        evaluator = build_evaluator(cfg, name, str(Path(cfg.OUTPUT_DIR) / "inference"))
        quiet = None if comm.is_main_process() else True
        loader = build_detection_test_loader(cfg, name)
        with shielded(loader) as batches:
            progress = tqdm(batches, "Scoring", len(loader), leave=False, disable=quiet)
            scores = inference_on_dataset(model, progress, evaluator)
        if scores:
            brief = ", ".join(f"{task} AP {values['AP']:.1f}" for task, values in scores.items())
            title = name if len(cfg.DATASETS.TEST) > 1 else "Scores"
            logger.info(f"{title}:\n{format_scores(scores)}" if table else f"{title}: {brief}")
            everything.append(dict(scores))
    return everything[0] if everything else {}


def headline(scores: dict[str, dict[str, float]]) -> float:
    """Mask AP where there are masks, otherwise box AP."""
    return scores["segm" if "segm" in scores else "bbox"]["AP"]
