"""Cityscapes mask AP by cityscapesscripts' own matching, run in memory."""

import copy
import io
from typing import Any

import numpy as np
from detectron2.structures import Instances
from PIL import Image

from ..data.formats.cityscapes import CLASSES
from ..data.samples import Record
from ..utils.errors import UserError
from .base import Evaluator
from .scores import IOU_THRESHOLDS, Scores, summarise

LABEL_IDS = {name: label_id for label_id, name in CLASSES.items()}


class CityscapesEvaluator(Evaluator):
    """Each rank matches its own frames, so only intersections are gathered, not masks."""

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            from cityscapesscripts.evaluation import evalInstanceLevelSemanticLabeling as official
        except ImportError:
            official = None
        if official is None or not hasattr(np, "in1d"):
            raise UserError("To score Cityscapes, run: pip install cityscapesscripts 'numpy<2.4'")
        self.official = official
        self.settings = copy.copy(official.args)
        self.settings.instLabels = list(LABEL_IDS)

    def process_image(self, record: Record, instances: Instances) -> dict[str, Any]:
        masks = {}
        columns = instances.pred_masks, instances.pred_classes.tolist(), instances.scores.tolist()
        for mask, index, score in zip(*columns, strict=True):
            if label_id := LABEL_IDS.get(self.classes[index]):
                file = io.BytesIO()  # the scripts open each mask as an image file
                Image.fromarray(mask.bool().numpy()).save(file, "BMP")
                masks[file] = {"labelID": label_id, "conf": score}
        return self._match(record, masks)

    def score(self, images: list[tuple[Record, Any]]) -> Scores:
        matches = {i: match or self._match(record, {}) for i, (record, match) in enumerate(images)}
        ap = np.full((len(self.classes), len(IOU_THRESHOLDS)), np.nan)
        for index, name in enumerate(self.classes):
            if name in LABEL_IDS:
                ap[index] = [self._ap(matches, name, each) for each in self.settings.overlaps]
        return {"segm": summarise(ap, self.classes)}

    def _match(self, record: Record, masks: dict[io.BytesIO, Any]) -> dict[str, Any]:
        """Intersect one frame's predicted masks with its labels, in the scripts' own form."""
        [objects] = self.official.instances2dict([record["label_file"]]).values()
        objects = self.official.filterGtInstances(objects, self.settings)
        with Image.open(record["label_file"]) as ids:
            truth, predicted = self.official.assignGt2Preds(objects, ids, masks, self.settings)
        for name in LABEL_IDS:
            # The matches refer to the mask files, which would otherwise stay in memory.
            for match in [*predicted[name], *(m for x in truth[name] for m in x["matchedPred"])]:
                del match["imgName"]
        return {"groundTruth": truth, "prediction": predicted}

    def _ap(self, matches: dict[int, Any], name: str, iou: float) -> float:
        """Return one class's AP at one IoU threshold."""
        settings = copy.copy(self.settings)
        settings.instLabels, settings.overlaps = [name], [iou]
        try:
            return self.official.evaluateMatches(matches, settings).item()
        except IndexError:  # Raised when all of a class's detections lie in ignored regions
            return 0.0
