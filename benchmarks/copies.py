"""Measure how well copies of a folder's images are recognised, and distinct ones kept apart.

python benchmarks/copies.py FOLDER
"""

import argparse
import tempfile
from pathlib import Path

from PIL import Image

from repadapter_d2.data.checks.copies import ImageId, find_copies, image_ids
from repadapter_d2.data.checks.decoding import check_images
from repadapter_d2.data.images import IMAGE_SUFFIXES
from repadapter_d2.data.problems import Problems
from repadapter_d2.data.samples import Sample

#: The scale and the JPEG quality of each kind of copy.
COPIES = [(1.0, 75), (0.5, 75)]


def identify(paths: list[Path]) -> list[ImageId]:
    samples = [Sample(Path(), path.name, path.name, path, None) for path in paths]
    check_images(samples, Problems())
    return image_ids(samples)


def save_copy(path: Path, target: Path, scale: float, quality: int) -> Path:
    image = Image.open(path).convert("RGB")
    size = round(scale * image.width), round(scale * image.height)
    image.resize(size).save(target, quality=quality)
    return target


def without_paths(images: list[ImageId]) -> list[ImageId]:
    """Return the images as a model knows them after their files are deleted."""
    return [image._replace(path=None) for image in images]


def report_distinct_images(images: list[ImageId]) -> None:
    """Print the images that are taken for a copy of an earlier one, to be checked by eye."""
    by_fingerprint = 0
    pairs = []
    for index, image in enumerate(images):
        [original] = find_copies([image], images[:index])
        if original is not None:
            pairs.append(f"  {image.path} and {images[original].path}")
        by_fingerprint += find_copies([image], without_paths(images[:index])) != [None]
    print(f"{len(pairs)} of {len(images)} images are taken for a copy of another", *pairs, sep="\n")
    print(f"With the other's file deleted: {by_fingerprint}")


def report_copies(images: list[ImageId], copies: list[ImageId], title: str) -> None:
    """Print how many copies lead to their own original, to another image, and to none."""
    for originals, state in ((images, "present"), (without_paths(images), "deleted")):
        found = find_copies(copies, originals)
        right = sum(index == original for index, original in enumerate(found))
        missed = found.count(None)
        other = len(found) - right - missed
        print(
            f"{title}, originals {state}: {right} recognised, {other} as another, {missed} missed"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    files = parser.parse_args().folder.rglob("*")
    paths = sorted(path for path in files if path.suffix.lower() in IMAGE_SUFFIXES)
    images = identify(paths)
    report_distinct_images(images)
    for scale, quality in COPIES:
        with tempfile.TemporaryDirectory() as folder:
            copies = [
                save_copy(path, Path(folder) / f"{index}.jpg", scale, quality)
                for index, path in enumerate(paths)
            ]
            report_copies(images, identify(copies), f"Scale {scale:g}, quality {quality}")


if __name__ == "__main__":
    main()
