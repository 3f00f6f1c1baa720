"""Repair or refuse the objects of one split, whatever format they came from."""

from ..masks import repair_mask
from ..problems import Problems
from ..samples import Label, Sample, Split

# Tools disagree on whether pixels count from 0 or 1. That much is clipped without a word.
EDGE_TOLERANCE = 1.0
CROWDS = "'iscrowd' regions, not learned or scored unless DATASETS.CROWDS_AS_OBJECTS is True"


def check_objects(split: Split, masks: bool, problems: Problems) -> None:
    file = split.source.labels
    boxes = [label.box for sample in split.samples for label in sample.labels]
    if boxes and all(max(box) <= 2 for box in boxes):
        kind = "Splits whose boxes (bbox, bndbox) are normalised to the image, not in pixels"
        problems.refuse(kind, str(file))
        return
    if masks and boxes and not any(x.segmentation for s in split.samples for x in s.labels):
        kind = "Splits with boxes but no 'segmentation' (use a config without masks)"
        problems.refuse(kind, str(file))
        masks = False
    for sample in split.samples:
        if sample.size:
            sample.labels = [x for x in sample.labels if _repair(sample, x, masks, problems)]
            _warn_of_repeats(sample, problems)
            for label in (label for label in sample.labels if label.crowd):
                problems.warn(CROWDS, sample.where(label))

    labels = [label for sample in split.samples for label in sample.labels]
    if labels and all(label.crowd or label.difficult for label in labels):
        kind = (
            "Splits where every object is 'iscrowd' or 'difficult' (clear the flag, or set "
            "DATASETS.CROWDS_AS_OBJECTS True)"
        )
        problems.refuse(kind, str(file))
    elif not labels and not problems.refused:
        problems.refuse("Splits with no usable objects", f"{file}: {len(split.samples)} images")


def _repair(sample: Sample, label: Label, masks: bool, problems: Problems) -> bool:
    """False if the object is to be dropped."""
    assert sample.size
    width, height = sample.size
    x0, y0, x1, y1 = label.box
    if x0 == x1 or y0 == y1:
        problems.warn("Boxes of no size, dropped", sample.where(label))
        return False
    if x0 > x1 or y0 > y1:
        problems.warn("Boxes with reversed corners, put in order", sample.where(label))
        (x0, x1), (y0, y1) = sorted([x0, x1]), sorted([y0, y1])
    if x0 >= width or y0 >= height or x1 <= 0 or y1 <= 0:
        problems.warn("Boxes wholly outside the image, dropped", sample.where(label))
        return False
    if max(-x0, -y0, x1 - width, y1 - height) > EDGE_TOLERANCE:
        problems.warn("Boxes past the edge of the image, clipped", sample.where(label))
    label.box = [max(x0, 0.0), max(y0, 0.0), min(x1, float(width)), min(y1, float(height))]
    if not masks:
        label.segmentation = None
    return not masks or repair_mask(sample, label, problems)


def _warn_of_repeats(sample: Sample, problems: Problems) -> None:
    seen = set()
    for label in sample.labels:
        # Kept, since two objects can share a box.
        if (key := (label.name, *label.box)) in seen:
            problems.warn("Duplicate boxes of one class in one image, kept", sample.where(label))
        seen.add(key)
