"""Notice boxes that are not in their format's form: corners in COCO's, sizes in VOC's.

No single box can tell, so the whole split votes.
"""

import math

from ..masks import mask_extent
from ..problems import Problems
from ..samples import Label, Sample, Split

# A format is the same throughout a file, so an even spread of its boxes is enough.
MAX_VOTERS = 2000
KIND = "Files whose 'bbox' is not [x, y, width, height] in pixels"


def check_box_format(split: Split, problems: Problems) -> None:
    if split.source.format == "coco":
        _check_coco(split, problems)
    elif split.source.format == "voc":
        _check_voc(split, problems)


def _check_voc(split: Split, problems: Problems) -> None:
    """Boxes dragged backwards are reversed too, but read as sizes many would leave the image."""
    boxes = [(s, x, s.size) for s in split.samples for x in s.labels if s.size]
    reversed_ = [(s, x) for s, x, _ in boxes if x.box[0] > x.box[2] or x.box[1] > x.box[3]]
    fit = sum(
        x.box[0] + x.box[2] <= w + 2 and x.box[1] + x.box[3] <= h + 2 for _, x, (w, h) in boxes
    )
    if len(reversed_) >= max(2, 0.1 * len(boxes)) and fit >= 0.95 * len(boxes):
        kind = "Splits whose xmax and ymax hold the width and height (add xmin and ymin to them)"
        problems.refuse(kind, reversed_[0][0].where(reversed_[0][1]))


def _check_coco(split: Split, problems: Problems) -> None:
    voters = [(sample, label) for sample in split.samples for label in sample.labels]
    voters = [(s, label) for s, label in voters if label.box[:2] != label.box[2:]]
    voters = voters[:: len(voters) // MAX_VOTERS + 1]
    possible = [(s, label) for s, label in voters if _area(_as_written(label)) > 0]
    likely = [(s, label) for s, label in possible if _fits_only_as_corners(s, label)]
    off_mask = [(s, label) for s, label in voters if _mask_overlap(label, label.box) < 0.3]
    if likely and len(possible) >= 0.9 * len(voters) and len(likely) >= 0.2 * len(voters):
        (sample, label), cause = likely[0], "holds two corners, as do the file's other boxes"
    elif len(off_mask) > len(voters) / 2:
        (sample, label), cause = off_mask[0], "is not around its mask, nor are most others"
    else:
        return
    written = ", ".join(f"{value:g}" for value in _as_written(label))
    problems.refuse(KIND, f"{sample.where(label)}: [{written}] {cause}")


def _as_written(label: Label) -> list[float]:
    x0, y0, x1, y1 = label.box
    return [x0, y0, x1 - x0, y1 - y0]


def _area(box: list[float]) -> float:
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)


def _mask_overlap(label: Label, box: list[float]) -> float:
    """IoU with the box around the mask. NaN, which loses every comparison, with no real mask."""
    extent = mask_extent(label.segmentation)
    if not extent or _area(extent) < 16:
        return math.nan
    shared = _area([*map(max, box[:2], extent[:2]), *map(min, box[2:], extent[2:])])
    return shared / (_area(box) + _area(extent) - shared)


def _fits_only_as_corners(sample: Sample, label: Label) -> bool:
    corners = _as_written(label)
    if not math.isnan(overlap := _mask_overlap(label, corners)):
        return overlap > max(0.8, _mask_overlap(label, label.box) + 0.1)
    if label.area and abs(_area(corners) - label.area) < 1 and _area(label.box) > 1.1 * label.area:
        return True
    width, height = sample.size or (math.inf, math.inf)
    overflows = label.box[2] > 1.05 * width or label.box[3] > 1.05 * height
    return overflows and corners[2] <= width + 1 and corners[3] <= height + 1
