"""Training batches that can start at any step."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import DatasetFromList, get_detection_dataset_dicts, samplers
from detectron2.data.common import AspectRatioGroupedDataset
from detectron2.utils import comm
from torch.utils.data import DataLoader

from ..utils.logs import logger
from ..utils.seeds import derive_seed, reseed
from ..utils.signals import workers_ignore_signals
from .mapper import Mapper
from .samples import Record, non_crowd_annotations


def training_records(names: Sequence[str], only_with_objects: bool) -> list[Record]:
    records = get_detection_dataset_dicts(names, filter_empty=False)
    if only_with_objects and (empty := sum(not x.get("annotations") for x in records)):
        logger.warning(
            f"{empty} training images have no objects, and are left out. To learn from them what "
            "is background, set DATALOADER.FILTER_EMPTY_ANNOTATIONS False."
        )
    # An image of nothing but crowd regions is no background.
    return [
        x
        for x in records
        if non_crowd_annotations(x) or not (only_with_objects or x.get("annotations"))
    ]


class Batches:
    """Endless batches. Each depends on the seed, the rank, its stream and its number alone."""

    def __init__(self, cfg: CfgNode, augmentations: Sequence[Any] = ()) -> None:
        self.loader, self.seed, self.rank = cfg.DATALOADER, cfg.SEED, comm.get_rank()
        self.size = cfg.SOLVER.IMS_PER_BATCH // comm.get_world_size()
        self.mapper = Mapper(cfg, True, extra=augmentations)
        records = training_records(cfg.DATASETS.TRAIN, self.loader.FILTER_EMPTY_ANNOTATIONS)
        self.records = DatasetFromList(records, copy=False)
        grouped = self.loader.ASPECT_RATIO_GROUPING
        self.shapes = [{s: x[s] if grouped else 0 for s in ("width", "height")} for x in records]

    @contextlib.contextmanager
    def stream(self, name: str, start: int = 0) -> Iterator[Iterator[list[Record]]]:
        """The batches of the stream `name`, from number `start` on.

        Taking one also seeds what the model draws for it, such as its anchors and proposals.
        """
        entries = (
            {"index": i, **self.shapes[i]} for i in self.sampler(derive_seed(self.seed, name))
        )
        order = enumerate(AspectRatioGroupedDataset(entries, self.size))
        keys = ((name, *batch) for batch in itertools.islice(order, start, None))
        options: dict[str, Any] = {"num_workers": self.loader.NUM_WORKERS, "collate_fn": list}

        def seeding(batches: Iterator[list[Record]]) -> Iterator[list[Record]]:
            for number, batch in enumerate(batches, start):
                reseed(self.seed, self.rank, name, number, "model")
                yield batch

        with workers_ignore_signals(DataLoader(self, None, sampler=keys, **options)) as batches:  # type: ignore[arg-type]
            yield seeding(batches)

    def __getitem__(self, key: tuple[str, int, list[dict[str, int]]]) -> list[Record]:
        name, number, entries = key
        reseed(self.seed, self.rank, name, number)
        return self.mapper.batch([self.records[entry["index"]] for entry in entries])

    def sampler(self, seed: int) -> Iterable[int]:
        """Detectron2's own choice of sampler gives no way to seed it."""
        kind, records, loader = (
            getattr(samplers, self.loader.SAMPLER_TRAIN),
            self.records,
            self.loader,
        )
        if kind is samplers.RepeatFactorTrainingSampler:
            factors = kind.repeat_factors_from_category_frequency(records, loader.REPEAT_THRESHOLD)
            return kind(factors, seed=seed)
        if kind is samplers.RandomSubsetTrainingSampler:
            return kind(len(records), loader.RANDOM_SUBSET_RATIO, True, seed, self.seed)
        return kind(len(records), seed=seed)
