"""YOLO: a text file an image, with a row for each box or polygon in fractions of the image."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from ...utils.files import write_atomically
from ..problems import Problems
from ..samples import Label, Sample, Source, Split
from .parsing import BAD_ENTRY, BAD_FILE, MAX_YOLO_BYTES, number, read_lines
from .ultralytics import YAML_SUFFIXES, class_names, label_file, read_yaml
from .ultralytics import find as find
from .ultralytics import source as source


class Row(NamedTuple):
    sample: Sample
    entry: str
    name: str
    values: list[float]


def read(source: Source, problems: Problems) -> Split:
    about = read_yaml(source.labels) if source.labels.suffix.lower() in YAML_SUFFIXES else {}
    names = class_names(about, source, problems)
    samples, rows = [], []
    for image in source.files:
        path = label_file(image)
        samples.append(Sample(path, image.name, image.stem, image, None, in_fractions=True))
        if path.exists():
            rows += _rows(samples[-1], names, problems)
        else:
            problems.warn("Images with no label file, taken as background", str(image))
    _check_pairing(samples, problems)
    kind = _kind(rows, about)
    if kind:
        problems.warn(f"{kind} rows, read as plain boxes", f"{source.labels}")
    for row in rows:
        try:
            row.sample.labels.append(_label(row, kind))
        except ValueError as error:
            problems.refuse(BAD_ENTRY, f"{row.sample.label_file}: {row.entry}: {error}")
    names = names or {int(row.name): row.name for row in rows}
    return Split(source, samples, list(names.values()), {}, {v: k for k, v in names.items()})


def write(folder: Path, samples: list[Sample], classes: list[str]) -> None:
    """A row holds one polygon, so a mask's parts are joined by cuts of no width."""
    for sample in samples:
        lines = []
        for label in sample.labels:
            x0, y0, x1, y1 = label.box
            values = [(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0]
            if parts := label.segmentation:
                loops = [[*part, *part[:2], *parts[0][:2]] for part in parts]
                values = parts[0] if len(parts) == 1 else [v for loop in loops for v in loop]
            fractions = (np.reshape(values, (-1, 2)) / np.array(sample.size)).ravel()
            lines.append(
                " ".join([str(classes.index(label.name)), *(f"{v:.6f}" for v in fractions)])
            )
        path = folder / "labels" / Path(sample.listed_name).with_suffix(".txt")
        write_atomically(path, "".join(f"{line}\n" for line in lines))
    about = {"train": "images", "names": dict(enumerate(classes))}
    write_atomically(
        folder / "data.yaml", "# Model-labelled\n" + yaml.safe_dump(about, allow_unicode=True)
    )


def _rows(sample: Sample, names: dict[int, str], problems: Problems) -> list[Row]:
    try:
        lines = read_lines(sample.label_file, MAX_YOLO_BYTES)
    except ValueError as error:
        problems.refuse(BAD_FILE, f"{sample.label_file}: {error}")
        return []
    rows = []
    for place, line in enumerate(lines, 1):
        if not (words := line.split()):
            continue
        try:
            index, *values = (number(word, "each column") for word in words)
            if not index.is_integer() or index < 0 or (names and index not in names):
                raise ValueError(
                    f"the class {words[0]} is not among the {len(names)} that have names"
                )
        except ValueError as error:
            problems.refuse(BAD_ENTRY, f"{sample.label_file}: line {place}: {error}")
            continue
        rows.append(Row(sample, f"line {place}", names.get(int(index), str(int(index))), values))
    return rows


def _kind(rows: list[Row], about: dict[str, Any]) -> str:
    """ "Pose" or "Oriented-box" if the split's rows are those. Either can look like a polygon."""
    if "kpt_shape" in about or about.get("task") == "pose":
        return "Pose"
    if len({len(row.values) for row in rows}) != 1 or (length := len(rows[0].values)) < 6:
        return ""
    table = np.array([row.values for row in rows])
    if length % 3 == 1 and np.isin(table[:, 6::3], (0, 1, 2)).all():
        return "Pose"
    if length % 2:
        return ""
    points = table.reshape(len(rows), -1, 2)
    if length == 8:
        is_parallel = (
            np.abs(points[:, 0] + points[:, 2] - points[:, 1] - points[:, 3]).max() < 0.005
        )
        is_turned = np.abs(points[:, 0] - points[:, 1]).min(axis=1).max() > 0.005
        if about.get("task") == "obb" or (is_parallel and is_turned):
            return "Oriented-box"
    # With no visibility column: a box that fits the image, then points in it or at 0, 0.
    centre, size, rest = points[:, :1], points[:, 1:2], points[:, 2:]
    rest = np.where((rest == 0).all(axis=2, keepdims=True), centre, rest)
    fits = (np.abs(centre - 0.5) + size / 2 <= 0.505).all()
    inside = (np.abs(rest - centre) <= size / 2 + 0.001).all(axis=2).mean() > 0.95
    # Small polygons pass that by chance. But their second point lies among their others, and they
    # fill little of that box.
    reach = np.abs(rest - centre).max(axis=(1, 2))
    apart = np.abs(size - centre).max(axis=(1, 2)) > 2 * reach
    fills = reach > size.max(axis=(1, 2)) / 3
    return "Pose" if len(rows) >= 4 and fits and inside and (apart | fills).mean() > 0.5 else ""


def _label(row: Row, kind: str) -> Label:
    values = row.values[:4] if kind == "Pose" else row.values
    if len(values) < 4 or len(values) % 2:
        raise ValueError(
            f"it has {len(row.values) + 1} columns, but a box has 5 and a polygon 7, 9 or more. "
            "Remove any column of scores"
        )
    if max(map(abs, values)) > 2:
        raise ValueError("it is in pixels or percent, not in fractions of the image's size")
    if len(values) == 4:
        x, y, width, height = values
        return Label(
            row.entry, row.name, [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        )
    xs, ys = values[::2], values[1::2]
    return Label(
        row.entry, row.name, [min(xs), min(ys), max(xs), max(ys)], None if kind else [values]
    )


def _check_pairing(samples: list[Sample], problems: Problems) -> None:
    owners: dict[Path, Sample] = {}
    for sample in samples:
        if (
            other := owners.setdefault(sample.label_file, sample)
        ) is not sample and other.label_file.exists():
            problems.refuse(
                "Names that fit several images", f"{other.where()}, {sample.listed_name}"
            )
    if len({sample.image_id for sample in samples}) < len(samples):
        for sample in samples:
            sample.image_id = str(sample.path)
