"""Write results.json and the CSV tables, from the journal."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..utils.files import PARTIAL, report_write_errors
from ..utils.tables import write_csv
from .journal import Journal, Result
from .review import expected_corrections, rank_images


def write_tables(
    folder: Path, journal: Journal, keys: list[str], classes: list[str], threshold: float
) -> None:
    """Write all tables for the input files `keys`, in that order."""

    def results() -> Iterator[Result]:
        return (each for key in keys if key in journal.progress for each in journal.results(key))

    _write_coco_results(folder / "results.json", journal, keys)
    header = ["file", "class", "score", "x0", "y0", "x1", "y1"]
    write_csv(folder / "detections.csv", header, _detection_rows(results(), threshold))
    counts = _count_rows(results(), len(classes), threshold)
    write_csv(folder / "counts.csv", ["file", *classes], counts)
    header = ["file", "priority", "prelabel_image"]
    write_csv(folder / "review.csv", header, _review_rows(results(), threshold))


def _write_coco_results(path: Path, journal: Journal, keys: list[str]) -> None:
    """Write the detections of all images one by one, since together they may not fit in memory."""
    entries = (
        {"image_id": image_id, **detection, "file_name": result.file}
        for image_id, key in enumerate(keys, 1)
        if key in journal.progress and (result := journal.result(key, frame=None))
        for detection in result.detections
    )
    partial = path.with_name(f".{path.name}{PARTIAL}")
    with report_write_errors(path):
        # A file name may not be valid UTF-8. These escapes are valid JSON.
        with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.write("[")
            for index, entry in enumerate(entries):
                file.write((",\n" if index else "\n") + json.dumps(entry, ensure_ascii=False))
            file.write("\n]\n")
        partial.replace(path)


def _detection_rows(results: Iterable[Result], threshold: float) -> Iterator[list[object]]:
    for result in results:
        for detection in result.detections:
            if detection["score"] >= threshold:
                x, y, width, height = detection["bbox"]
                corners = [round(value, 2) for value in (x, y, x + width, y + height)]
                score = round(detection["score"], 6)
                yield [result.name, detection["category_name"], score, *corners]


def _count_rows(
    results: Iterable[Result], class_count: int, threshold: float
) -> Iterator[list[object]]:
    for result in results:
        counts = Counter(x["category_id"] for x in result.detections if x["score"] >= threshold)
        yield [result.name, *(counts[index] for index in range(class_count))]


def _review_rows(results: Iterable[Result], threshold: float) -> Iterator[list[object]]:
    names, corrections, thumbnails = [], [], []
    for result in results:
        names.append((result.name, result.prelabel_image))
        corrections.append(expected_corrections([x["score"] for x in result.detections], threshold))
        thumbnails.append(bytes.fromhex(result.thumbnail))
    for index, priority in rank_images(corrections, thumbnails):
        name, prelabel_image = names[index]
        yield [name, round(priority, 4), prelabel_image]
