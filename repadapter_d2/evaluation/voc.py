"""The VOC protocol, on the checked records rather than on the XML files."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from detectron2.evaluation.pascal_voc_evaluation import voc_ap
from detectron2.structures import Boxes, Instances, pairwise_iou

from ..data.samples import Record
from .base import Evaluator
from .scores import IOU_THRESHOLDS, Scores, summarise

TRUE_POSITIVE, FALSE_POSITIVE, IGNORED = 1, 0, -1


@dataclass
class VocEvaluator(Evaluator):
    """Scores boxes by VOC's AP: at `eleven_points` of recall (2007), or as the curve's area."""

    eleven_points: bool

    def process_image(self, record: Record, instances: Instances) -> np.ndarray:
        """Return a row for each detection: class, score, and its status at each IoU threshold."""
        instances = instances[instances.scores.argsort(descending=True, stable=True)]
        classes, truth = instances.pred_classes.numpy(), record["annotations"]
        status = np.full((len(instances), len(IOU_THRESHOLDS)), FALSE_POSITIVE)
        if truth:
            # VOC's "+ 1" in widths is already in the boxes, whose lower corners the reader moved.
            iou = pairwise_iou(instances.pred_boxes, Boxes([x["bbox"] for x in truth])).numpy()
            iou *= classes[:, None] == np.array([x["category_id"] for x in truth])
            taken = np.zeros((len(truth), len(IOU_THRESHOLDS)), dtype=bool)
            for detection, best in enumerate(iou.argmax(axis=1)):
                overlaps = iou[detection, best] > np.array(IOU_THRESHOLDS, dtype=iou.dtype)
                if truth[best].get("difficult"):
                    status[detection, overlaps] = IGNORED
                else:
                    status[detection, overlaps & ~taken[best]] = TRUE_POSITIVE
                    taken[best] |= overlaps
        return np.column_stack([classes, instances.scores.float().numpy(), status])

    def score(self, images: list[tuple[Record, Any]]) -> Scores:
        per_image = [rows for _, rows in images if rows is not None]
        rows = np.concatenate([np.empty((0, 2 + len(IOU_THRESHOLDS))), *per_image])
        rows = rows[np.argsort(-rows[:, 1], kind="stable")]
        truth = [x for record, _ in images for x in record["annotations"] if not x.get("difficult")]
        ap = np.full((len(self.classes), len(IOU_THRESHOLDS)), np.nan)
        for index, objects in enumerate(np.bincount([x["category_id"] for x in truth])):
            if objects:
                ap[index] = [self._ap(each, objects) for each in rows[rows[:, 0] == index, 2:].T]
        return {"bbox": summarise(ap, self.classes)}

    def _ap(self, status: np.ndarray, objects: int) -> float:
        """Return the AP of one class's detections, which are sorted by falling confidence."""
        tp = status[status != IGNORED].cumsum()
        return voc_ap(tp / objects, tp / np.arange(1, len(tp) + 1), self.eleven_points)
