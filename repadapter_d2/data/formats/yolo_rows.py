"""Tell what the numbers in YOLO rows mean, since polygons, poses and tracks can look alike."""

from typing import Any

import numpy as np

from ..samples import Label

#: The kinds of row: boxes and polygons in any mix, a box with keypoints, or four corners.
PLAIN, POSE, ORIENTED = "Box or polygon", "Pose", "Oriented-box"
#: How far rounding may have moved a coordinate, in fractions of the image.
ROUNDING_TOLERANCE = 0.005
#: Fewer polygons than this can pass for poses by chance.
MIN_ROWS_TO_RECOGNISE_POSES = 4


def kind_of_rows(rows: list[list[float]], settings: dict[str, Any]) -> str:
    """Return PLAIN, POSE or ORIENTED for a split's rows. Raise ValueError if they are ambiguous.

    Args:
        rows: each row's numbers after the class.
        settings: the dataset's YAML, whose `task` or `kpt_shape` decides.
    """
    task = settings.get("task")
    if "kpt_shape" in settings or task == "pose":
        return POSE
    if task == "obb":
        return ORIENTED
    long_rows = [row for row in rows if len(row) >= 6]
    if task == "segment" or not long_rows:
        return PLAIN
    if len({len(row) for row in rows}) == 1 and (kind := _kind_of_table(np.array(rows))):
        return kind
    # `label_of_row` refuses rows of an odd length.
    _refuse_extra_columns([row for row in long_rows if len(row) % 2 == 0])
    return PLAIN


def _kind_of_table(table: np.ndarray) -> str | None:
    """Return POSE or ORIENTED if the (rows, numbers) array looks like either, or else None."""
    count, length = table.shape
    if length % 3 == 1 and np.isin(table[:, 6::3], (0, 1, 2)).all():  # A column of visibilities
        return POSE
    if length == 8 and _are_rotated_rectangles(table.reshape(count, 4, 2)):
        return ORIENTED
    for per_point in (2, 3):  # The third may be a confidence.
        if length == 6 or (length - 4) % per_point:
            continue
        points = table[:, 4:].reshape(count, -1, per_point)[..., :2]
        if _are_points_in_boxes(table[:, :4], points):
            if count < MIN_ROWS_TO_RECOGNISE_POSES:
                raise ValueError("the rows may be polygons, or boxes followed by keypoints")
            return POSE
    return None


def _are_rotated_rectangles(corners: np.ndarray) -> bool:
    """Return whether (rows, 4, 2) corners all form parallelograms, and not all upright ones."""
    first, second, third, fourth = corners.swapaxes(0, 1)
    are_parallelograms = np.abs(first + third - second - fourth).max() < ROUNDING_TOLERANCE
    any_is_tilted = np.abs(first - second).min(axis=1).max() > ROUNDING_TOLERANCE
    return bool(are_parallelograms and any_is_tilted)


def _are_points_in_boxes(boxes: np.ndarray, points: np.ndarray) -> bool:
    """Return whether each row is a box, (rows, 4), and then keypoints in it, (rows, points, 2)."""
    centre, size = boxes[:, None, :2], boxes[:, None, 2:]
    is_unlabelled = (points == 0).all(axis=2, keepdims=True)
    offsets = np.where(is_unlabelled, 0, np.abs(points - centre))
    fraction_inside = (offsets <= size / 2 + 0.001).all(axis=2).mean()
    if not _are_within_image(boxes).all() or fraction_inside <= 0.95:
        return False
    # Small polygons get this far by chance. But their second point, read as the size, lies among
    # their other points, and those fill little of the box.
    spread = offsets.max(axis=(1, 2))
    size_is_no_point = np.abs(size - centre).max(axis=(1, 2)) > 2 * spread
    fills_box = spread > size.max(axis=(1, 2)) / 3
    return bool((size_is_no_point | fills_box).mean() > 0.5)


def _are_within_image(boxes: np.ndarray) -> np.ndarray:
    """Return whether each of (rows, 4) centres and sizes is a box within the image."""
    return (np.abs(boxes[:, :2] - 0.5) + boxes[:, 2:] / 2 <= 0.5 + ROUNDING_TOLERANCE).all(axis=1)


def _refuse_extra_columns(polygons: list[list[float]]) -> None:
    """Raise ValueError if the rows' last two numbers may be a score and a track id, not a point."""
    if not polygons:
        return
    ends_in_track_id = all(row[-1] >= 1 and row[-1].is_integer() for row in polygons)
    may_be_boxes = (
        all(len(row) == 6 for row in polygons)
        and _are_within_image(np.array(polygons)[:, :4]).mean() >= 0.9
    )
    if ends_in_track_id or may_be_boxes:
        raise ValueError(
            "the rows may be polygons, or their last two columns may be extra ones, such as a "
            "confidence score and a track id"
        )


def label_of_row(entry: str, name: str, row: list[float], kind: str) -> Label:
    """Return the object of one row, in fractions of the image. Raise ValueError if it is none."""
    values = row[:4] if kind == POSE else row
    if len(values) < 4 or len(values) % 2:
        raise ValueError(
            f"it has {len(row) + 1} columns, but a box has 5 and a polygon 7, 9 or more. "
            "Remove any column of scores or track ids"
        )
    if len(values) > 4 and values[-1] >= 2 and max(map(abs, values[:-1])) < 2:
        raise ValueError("its last column is no coordinate. Remove columns of scores and track ids")
    if max(map(abs, values)) > 2:
        raise ValueError("it is in pixels or percent, not in fractions of the image's size")
    if len(values) == 4:
        x, y, width, height = values
        return Label(entry, name, [x - width / 2, y - height / 2, x + width / 2, y + height / 2])
    xs, ys = values[::2], values[1::2]
    polygons = [values] if kind == PLAIN else None
    return Label(entry, name, [min(xs), min(ys), max(xs), max(ys)], polygons)
