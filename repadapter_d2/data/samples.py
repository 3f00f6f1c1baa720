"""What every reader produces and the checker repairs, and its form as a Detectron2 record."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from detectron2.structures import BoxMode

Record = dict[str, Any]


def non_crowd_annotations(record: Record) -> list[dict[str, Any]]:
    return [x for x in record.get("annotations", []) if not x.get("iscrowd")]


@dataclass(frozen=True)
class Source:
    """Where one split is. `labels` is the file or folder that a message names."""

    format: str
    labels: Path
    image_folders: tuple[Path, ...]
    #: For formats that are found file by file: YOLO's images, LabelMe's JSON.
    files: tuple[Path, ...] = ()


@dataclass(slots=True)
class Label:
    """One object. `box` is x0, y0, x1, y1 with pixel edges at whole numbers from 0."""

    entry: str
    name: str
    box: list[float]
    segmentation: Any = None
    area: float | None = None
    crowd: bool = False
    difficult: bool = False
    #: As the file has them, until they are checked: x, y and visibility of each.
    keypoints: Any = None


@dataclass(slots=True)
class Sample:
    """One image. `path` is None if it was not found; `size` is width, height."""

    label_file: Path
    listed_name: str
    image_id: int | str
    path: Path | None
    size: tuple[int, int] | None
    labels: list[Label] = field(default_factory=list)
    #: Whether its coordinates are still fractions of the image, whose size only decoding tells.
    in_fractions: bool = False
    #: From decoding: a hash of the pixels, and their extent if they have over 8 bits.
    digest: bytes = b""
    extent: tuple[float, float] | None = None

    def scale_to(self, size: tuple[int, int]) -> None:
        self.size, self.in_fractions = size, False
        for label in self.labels:
            for values in (label.box, *(label.segmentation or [])):
                values[:] = [value * size[index % 2] for index, value in enumerate(values)]

    def where(self, label: Label | None = None) -> str:
        return f"{self.label_file}: {self.listed_name}" + (f", {label.entry}" if label else "")

    def has_objects(self) -> bool:
        return any(not label.crowd for label in self.labels)

    def as_record(self, class_ids: dict[str, int]) -> Record:
        assert self.size, "only checked samples become records"
        annotations = []
        for label in self.labels:
            annotation = {
                "bbox": label.box,
                "bbox_mode": BoxMode.XYXY_ABS,
                "category_id": class_ids[label.name],
                "iscrowd": int(label.crowd),
                "difficult": int(label.difficult),
                "area": label.area,
                "segmentation": label.segmentation,
                "keypoints": label.keypoints,
            }
            annotations.append({k: v for k, v in annotation.items() if v is not None})
        return {
            "file_name": str(self.path),
            "label_file": str(self.label_file),
            "image_id": self.image_id,
            "width": self.size[0],
            "height": self.size[1],
            "annotations": annotations,
        }


@dataclass
class Split:
    """The images of one source, and the class names that it lists, used or not."""

    source: Source
    samples: list[Sample]
    listed_classes: list[str] = field(default_factory=list)
    #: The names of each class's keypoints, as the file has them.
    keypoint_names: dict[str, Any] = field(default_factory=dict)
    #: Each class's id in the label files, where they have ids.
    class_ids: dict[str, int | str] = field(default_factory=dict)
