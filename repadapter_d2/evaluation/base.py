"""The base class of the evaluators, which collects each image's results from every rank."""

from dataclasses import dataclass
from typing import Any

from detectron2.data import DatasetCatalog
from detectron2.evaluation import DatasetEvaluator
from detectron2.structures import Instances
from detectron2.utils import comm

from ..data.samples import Record
from ..utils.comm import gather
from ..utils.logs import logger
from .scores import Scores


@dataclass
class Evaluator(DatasetEvaluator):
    """Subclasses define `process_image`, which each rank runs, and `score`, for the main rank."""

    dataset_name: str
    classes: list[str]

    def __post_init__(self) -> None:
        self.records = {
            _image_key(record): record for record in DatasetCatalog.get(self.dataset_name)
        }
        self.reset()

    def process_image(self, record: Record, instances: Instances) -> Any:
        """Return what `score` needs of one image's predictions."""
        raise NotImplementedError

    def score(self, images: list[tuple[Record, Any]]) -> Scores:
        """Score every record with its result of `process_image`, or None if it has no detection."""
        raise NotImplementedError

    def reset(self) -> None:
        self.predictions: dict[Any, Any] = {}

    def process(self, inputs: list[Record], outputs: list[dict[str, Any]]) -> None:
        for image, output in zip(inputs, outputs, strict=True):
            if len(instances := output["instances"]):
                key = _image_key(image)
                self.predictions[key] = self.process_image(self.records[key], instances.to("cpu"))

    def evaluate(self) -> Scores:
        ranks = gather(self.predictions)
        if not comm.is_main_process():
            return {}
        predictions = {key: value for rank in ranks for key, value in rank.items()}
        results = self.score(
            [(record, predictions.get(key)) for key, record in self.records.items()]
        )
        scores = next(iter(results.values()))
        absent = [name for name in self.classes if f"AP-{name}" not in scores]
        if 0 < len(absent) < len(self.classes):
            logger.info("Classes with no objects, left out of the mean AP: %s", ", ".join(absent))
        return results


def _image_key(record: Record) -> Any:
    return record["image_id"] if "image_id" in record else record["file_name"]
