"""A folder of generated photos that a test can change as a user would, and that knows each one."""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
import yaml
from detectron2.data import DatasetCatalog
from PIL import Image

from repadapter_d2.utils.scenes import OUTLINES, coco_shape, draw_scene

CLASSES = list(OUTLINES)
SIDE = 64


@functools.cache
def photo(number):
    """Return the image, and each object's class and x, y, width and height."""
    pixels, objects = draw_scene(np.random.default_rng(number), SIDE)
    return Image.fromarray(pixels), [(CLASSES[c - 1], coco_shape(m)["bbox"]) for c, m in objects]


def number_of(path):
    """Return which photo a file shows. Only the tests read this from its name."""
    return int(Path(path).stem.rpartition("_")[2])


def numbers_in(*dataset_names):
    records = [record for name in dataset_names for record in DatasetCatalog.get(name)]
    return {number_of(record["file_name"]) for record in records}


def write_photos(root, format="coco", prefix="a", side=SIDE, suffix=".png", rename=None, **splits):
    """Write a dataset whose splits have these photos, in place of what is at `root`."""
    shutil.rmtree(root, ignore_errors=True)
    names = [(rename or {}).get(name, name) for name in CLASSES]
    for split, numbers in splits.items():
        files = {number: f"{prefix}_{number}{suffix}" for number in numbers}
        write_split(root, split, files, format, names, side)
    if format == "yolo":
        folders = {split: f"{split}/images" for split in splits}
        (root / "data.yaml").write_text(
            yaml.safe_dump(folders | {"names": ["spare", *names[::-1]]})
        )
    return root


def write_split(root, split, files, format, names, side):
    (root / split / "images").mkdir(parents=True)
    for number, file in files.items():
        photo(number)[0].resize((side, side)).save(root / split / "images" / file)
    if format == "coco":
        return write_coco_labels(root / split, {f"images/{x}": side for x in files.values()}, names)
    (root / split / "labels").mkdir()
    for number, file in files.items():
        rows = [
            [len(CLASSES) - CLASSES.index(name), *np.array([x + w / 2, y + h / 2, w, h]) / SIDE]
            for name, (x, y, w, h) in photo(number)[1]
        ]
        text = "".join(" ".join(map(str, row)) + "\n" for row in rows)
        (root / split / "labels" / file).with_suffix(".txt").write_text(text)


def write_coco_labels(folder, sides, names=CLASSES):
    """Write labels.json for the files in `sides`, which gives the side of each."""
    images, annotations = [], []
    for file, side in sides.items():
        number = number_of(file)
        images.append({"id": len(images) + 1, "file_name": file, "width": side, "height": side})
        for name, box in photo(number)[1]:
            ids = {"id": len(annotations) + 1, "category_id": 10 + CLASSES.index(name)}
            annotations.append(
                ids | {"image_id": len(images), "bbox": [v * side / SIDE for v in box]}
            )
    categories = [{"id": index, "name": name} for index, name in enumerate(names, 10)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "labels.json").write_text(json.dumps(content))


class ChangingFolder:
    """One split's folder, whose files are added, removed, renamed, saved again and resized."""

    def __init__(self, folder, numbers, random):
        self.folder, self.random, self.sides = folder, random, {}
        folder.mkdir(parents=True)
        for number in numbers:
            self.add(number)
        write_coco_labels(folder, self.sides)

    def add(self, number, image=None, suffix=".png"):
        image = image or photo(number)[0]
        file = f"{self.random.choice(['.', 'more'])}/{self.random.getrandbits(32)}_{number}{suffix}"
        (self.folder / file).parent.mkdir(exist_ok=True)
        image.save(self.folder / file, quality=self.random.randint(70, 95))
        self.sides[file] = image.width

    def change(self, numbers, other=None):
        """Change most files. `numbers` may be added, and files may go to the folder `other`."""
        for file in list(self.sides):
            path, number = self.folder / file, number_of(file)
            image = Image.open(path).convert("RGB")
            action = self.random.choice(
                ["keep", "keep", "remove", "rename", "save", "overwrite", "resize", "copy", "move"]
            )
            if action in ("remove", "rename", "save", "resize", "move"):
                path.unlink()
                del self.sides[file]
            if action == "overwrite":
                image.save(path, "JPEG", quality=90)
            elif action == "rename":
                self.add(number, image)
            elif action == "save":
                self.add(number, image, ".jpg")
            elif action == "resize":
                self.add(number, image.resize((self.random.choice([56, 96]),) * 2), ".jpg")
            elif action in ("copy", "move"):
                (other or self).add(number, image, ".jpg")
        for number in self.random.sample(numbers, 4):
            self.add(number)
        for each in filter(None, (self, other)):
            write_coco_labels(each.folder, each.sides)
