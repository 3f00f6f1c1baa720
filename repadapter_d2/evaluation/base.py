"""What all protocols share: collecting each image's results from every rank."""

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
    """Subclasses say what to keep of one image's predictions, and how to score all of them."""

    dataset_name: str
    classes: list[str]

    def __post_init__(self) -> None:
        self.records = {_key(record): record for record in DatasetCatalog.get(self.dataset_name)}
        self.reset()

    def keep(self, record: Record, instances: Instances) -> Any:
        raise NotImplementedError

    def score(self, images: list[tuple[Record, Any]]) -> Scores:
        """`images` holds every record, with None where nothing was predicted."""
        raise NotImplementedError

    def reset(self) -> None:
        self.kept: dict[Any, Any] = {}

    def process(self, inputs: list[Record], outputs: list[dict[str, Any]]) -> None:
        for image, output in zip(inputs, outputs, strict=True):
            if len(instances := output["instances"]):
                key = _key(image)
                self.kept[key] = self.keep(self.records[key], instances.to("cpu"))

    def evaluate(self) -> Scores:
        ranks = gather(self.kept)
        if not comm.is_main_process():
            return {}
        kept = {key: value for rank in ranks for key, value in rank.items()}
        results = self.score([(record, kept.get(key)) for key, record in self.records.items()])
        scores = next(iter(results.values()))
        if absent := [name for name in self.classes if f"AP-{name}" not in scores]:
            logger.info("Left out of the mean, with no objects to find: %s", ", ".join(absent))
        return results


def _key(record: Record) -> Any:
    return record["image_id"] if "image_id" in record else record["file_name"]
