"""What `repadapter check` and the start of training tell the user about the data."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tabulate import tabulate

from ...config import default_config
from ...errors import UserError
from ..formats.layout import LAYOUTS, find_sources
from .splits import Checked, check_own_data


@dataclass
class Report:
    classes: list[str]
    images: dict[str, int]
    objects: dict[str, Counter[str]]
    warnings: list[str]

    @classmethod
    def of(cls, checked: Checked) -> "Report":
        splits = checked.splits.items()
        return cls(
            checked.classes,
            {name: len(split) for name, split in splits},
            {name: Counter(x.name for s in split for x in s.labels) for name, split in splits},
            checked.findings.warnings(),
        )

    def as_json(self) -> dict[str, Any]:
        splits = {
            name: {"images": images, "objects": self.objects[name].total()}
            for name, images in self.images.items()
        }
        return {"classes": self.classes, "splits": splits, "warnings": self.warnings}

    def table(self) -> str:
        counts = self.objects.values()
        rows = [[name, *(count[name] for count in counts)] for name in self.classes]
        rows.append(["(all objects)", *(count.total() for count in counts)])
        rows.append(["(images)", *self.images.values()])
        return tabulate(rows, ["class", *self.images], disable_numparse=[0])

    def as_text(self) -> str:
        return "\n".join([self.table(), *(f"Warning: {line}" for line in self.warnings)])


def check_folder(path: str | Path, masks: bool) -> Report:
    """Check a folder's training and validation splits as the start of training would."""
    root = Path(path).expanduser().resolve()
    sources = find_sources(root, ["train", "val"])
    if "train" not in sources:
        raise UserError(f"Found no COCO or VOC training labels in {root}. {LAYOUTS}")
    defaults = default_config().DATASETS
    return Report.of(check_own_data(sources, masks, (), defaults.HOLDOUT, defaults.SPLIT_SEED))
