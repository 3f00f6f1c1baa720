"""report.html, predictions.json and scores.json."""

import base64
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from detectron2.data import MetadataCatalog
from detectron2.structures import BoxMode
from PIL import Image

from ..data.samples import Record, non_crowd_annotations
from ..utils.drawing import colour
from ..utils.files import write_atomically, write_json
from .errors import KINDS, ErrorBreakdown, find_mistakes
from .matching import EvalResult
from .scores import TITLES

FORMAT = 1
#: These bound the page's size, whatever the set's.
MOST_CLASSES, MOST_CONFUSED, MOST_IMAGES, MOST_CROPS, MOST_BOXES, PICTURE_SIDE = (
    200,
    16,
    8,
    12,
    200,
    640,
)

Reader = Callable[[Record], np.ndarray]


def write_report(
    folder: Path, outcome: EvalResult, read: Reader, model: str, threshold: float
) -> dict[str, Any]:
    """Write the three files, with errors counted at `threshold`. Return scores.json's content."""
    mistakes = find_mistakes(outcome, threshold)
    own_ids = MetadataCatalog.get(outcome.dataset).get("label_file_class_ids") or registered_ids(
        outcome
    )
    results = [
        {**x, "image_id": record.get("image_id", index), "category_id": own_ids[x["category_id"]]}
        for index, (record, found) in enumerate(outcome.images)
        for x in found
    ]
    write_json(folder / "predictions.json", results, indent=None)
    draws = resamples(outcome)
    intervals = {task: interval([m.ap(w) for w in draws]) for task, m in outcome.matches.items()}
    scores = {
        "format": FORMAT,
        "images": len(outcome.images),
        **outcome.scores,
        "threshold": threshold,
    }
    scores |= {"AP_intervals": intervals, "mistakes": mistakes.counts, "AP50_lost": mistakes.costs}
    write_json(folder / "scores.json", scores)

    thresholds = np.arange(1, 100) / 100
    curves = dict(
        zip(("Precision", "Recall", "F1"), outcome.matches["bbox"].curves(thresholds), strict=True)
    )
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = pages.get_template("report.html").render(
        model=model,
        scores=scores,
        tasks={task: title for task, title in TITLES.items() if task in outcome.scores},
        objects=int(outcome.matches["bbox"].objects.sum()),
        classes=class_rows(outcome, threshold, draws),
        class_count=len(outcome.classes),
        curves={
            name: [(t, v) for t, v in zip(thresholds, c, strict=True) if v == v]
            for name, c in curves.items()
        },
        best=dict(
            zip(
                curves, np.ravel(outcome.matches["bbox"].curves(np.array([threshold]))), strict=True
            )
        ),
        kinds=[
            (KINDS[k], mistakes.counts[k], mistakes.costs[k])
            for k in sorted(KINDS, key=lambda k: -mistakes.costs[k])
        ],
        confusion=confusion_table(outcome.classes, mistakes.confusion),
        worst=worst_images(outcome, threshold, read),
        unlabelled=unlabelled(outcome, mistakes, threshold, read),
    )
    write_atomically(folder / "report.html", page)
    return scores


def registered_ids(outcome: EvalResult) -> list[int]:
    mapping = MetadataCatalog.get(outcome.dataset).get("thing_dataset_id_to_contiguous_id", {})
    return sorted(mapping, key=mapping.get) or list(range(len(outcome.classes)))


def resamples(outcome: EvalResult) -> np.ndarray:
    """(draws, images): how often each image is drawn. Large sets need fewer draws."""
    images, detections = len(outcome.images), len(outcome.matches["bbox"].score)
    count = 200 if detections < 50_000 else 40
    return np.random.default_rng(0).multinomial(images, np.full(images, 1 / images), count)


def interval(values: Any) -> list[float]:
    finite = np.asarray(values)[np.isfinite(values)]
    return np.quantile(finite, [0.025, 0.975]).tolist() if finite.size else [0.0, 0.0]


def class_rows(outcome: EvalResult, threshold: float, draws: np.ndarray) -> list[dict[str, Any]]:
    """The worst classes first."""
    matches, rows = outcome.matches["bbox"], []
    hits, shown = matches.tallies(threshold)
    for label, name in enumerate(outcome.classes):
        row = {"name": name, "count": int(matches.objects[:, label].sum())}
        row["ap"] = {task: values.get(f"AP-{name}") for task, values in outcome.scores.items()}
        for key, whole in (("precision", shown[:, label]), ("recall", matches.objects[:, label])):
            totals = draws @ whole
            shares = (draws @ hits[:, label])[totals > 0] / totals[totals > 0]
            row[key] = whole.any() and (
                100 * hits[:, label].sum() / whole.sum(),
                *interval(100 * shares),
            )
        rows.append(row)
    first = next(iter(outcome.scores.values()))
    return sorted(rows, key=lambda row: first.get(f"AP-{row['name']}", 101))[:MOST_CLASSES]


def confusion_table(classes: list[str], table: np.ndarray) -> dict[str, Any]:
    wrong = table - np.diag(table.diagonal())
    kept = np.sort(np.argsort(-(wrong.sum(0) + wrong.sum(1))[:-1], kind="stable")[:MOST_CONFUSED])
    rows = [*kept, len(classes)]
    return {"names": [classes[i] for i in kept], "cells": table[np.ix_(rows, rows)].tolist()}


def worst_images(outcome: EvalResult, threshold: float, read: Reader) -> list[dict[str, Any]]:
    matches, pictures = outcome.matches["bbox"], []
    hits, shown = (each.sum(axis=1) for each in matches.tallies(threshold))
    missed, wrong = matches.objects.sum(axis=1) - hits, shown - hits
    for index in np.argsort(-(missed + wrong), kind="stable")[:MOST_IMAGES]:
        if missed[index] + wrong[index]:
            record, found = outcome.images[index]
            sure = [x for x in found if x["score"] >= threshold]
            about = {"missed": missed[index], "wrong": wrong[index]}
            pictures.append(about | picture(outcome, record, sure, Image.fromarray(read(record))))
    return pictures


def unlabelled(
    outcome: EvalResult, mistakes: ErrorBreakdown, threshold: float, read: Reader
) -> list[dict[str, Any]]:
    """The surest detections on the background, each with its surroundings."""
    matches, crops = outcome.matches["bbox"], []
    everything = [x for _, found in outcome.images for x in found]
    for row in np.flatnonzero((mistakes.kind == "background") & (matches.score >= threshold))[
        :MOST_CROPS
    ]:
        record, entry = outcome.images[matches.image[row]][0], everything[matches.place[row]]
        x, y, width, height = entry["bbox"]
        image = Image.fromarray(read(record))
        side = round(min(max(2 * width, 2 * height, 64), max(image.size)))
        left, top = round(x + (width - side) / 2), round(y + (height - side) / 2)
        crop = image.crop((left, top, left + side, top + side))
        crops.append(picture(outcome, record, [entry], crop, (left, top), PICTURE_SIDE // 2))
    return crops


def picture(
    outcome: EvalResult,
    record: Record,
    found: list[dict[str, Any]],
    image: Image.Image,
    corner: tuple[int, int] = (0, 0),
    side: int = PICTURE_SIDE,
) -> dict[str, Any]:
    """The page draws boxes and names over the JPEG, so the browser's fonts serve every script."""

    def boxes(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [
            {
                "box": BoxMode.convert(
                    x["bbox"], x.get("bbox_mode", BoxMode.XYWH_ABS), BoxMode.XYWH_ABS
                ),
                "name": outcome.classes[x["category_id"]],
                "colour": "#{:02x}{:02x}{:02x}".format(*colour(x["category_id"])),
                "score": x.get("score"),
            }
            for x in entries[:MOST_BOXES]
        ]

    view, buffer = (*corner, *image.size), io.BytesIO()
    image.thumbnail((side, side))
    image.save(buffer, "JPEG", quality=75)
    about = {"file": Path(record["file_name"]).name, "view": view}
    about["jpeg"] = base64.b64encode(buffer.getvalue()).decode()
    return about | {"truth": boxes(non_crowd_annotations(record)), "found": boxes(found)}
