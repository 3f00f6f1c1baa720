"""Find a YOLO dataset's class names, wherever the tool that made it put them."""

from pathlib import Path
from typing import Any

from ...utils.errors import UserError
from ...utils.output_marker import read_marker
from .lookup import list_folder
from .parsing import MAX_YOLO_BYTES, parse_name, read_json, read_text
from .yolo_layout import has_rows, is_dataset_yaml, is_yaml, read_yaml

#: Files with one name on each line, preferred ones first.
NAME_LISTS = (
    "classes.txt",  # LabelImg, Label Studio
    "obj.names",  # Darknet, CVAT
    "classes.names",
    "_darknet.labels",  # Roboflow
    "labels.txt",  # makesense.ai
    "_classes.txt",
    "class_names.txt",
    "names.txt",
    "label_list.txt",
    "predefined_classes.txt",
)
#: Label Studio also lists its classes here.
NOTES = "notes.json"

Names = dict[int, str]


class ClassNames:
    """Gives the class names that apply to each label file of a dataset."""

    def __init__(self, root: Path, yaml_file: Path | None) -> None:
        self.root = root
        self._from_yaml = _read_names(yaml_file) if yaml_file else {}
        self._by_folder: dict[Path, Names] = {}
        self._are_prelabels = read_marker(root).get("kind") == "prelabels"

    def of(self, label_folder: Path, image_folder: Path) -> Names:
        """Return the YAML's names, else those of the nearest file of names, else {}.

        LabelImg writes a list into each folder, and two folders' lists may differ.
        """
        if self._from_yaml:
            if self._are_prelabels and (label_folder / "classes.txt").is_file():
                return self._names_after_labelling(label_folder / "classes.txt")
            return self._from_yaml
        folders = [label_folder, image_folder, *label_folder.parents, *image_folder.parents]
        for folder in [*folders, self.root / "labels", self.root / "data"]:
            if folder not in self._by_folder:
                is_in_dataset = folder.is_relative_to(self.root)
                self._by_folder[folder] = _names_in(folder) if is_in_dataset else {}
            if self._by_folder[folder]:
                return self._by_folder[folder]
        return {}

    def _names_after_labelling(self, path: Path) -> Names:
        """Return the names that a labelling tool saved, which may add to the pre-labels' own."""
        saved = _read_names(path)
        if not self._from_yaml.items() <= saved.items():
            raise UserError(
                f"{path} numbers the classes in another way than data.yaml, so label files that "
                "were saved again no longer agree with the others. Correct a fresh copy of the "
                "pre-labels, and start LabelImg with their classes.txt. If all label files do use "
                "the new numbers, put those into data.yaml."
            )
        return saved


def _names_in(folder: Path) -> Names:
    """Return the class names that a file directly in `folder` gives, or {}."""
    files = {path.name.lower(): path for path in list_folder(folder)}
    for name in NAME_LISTS:
        if name in files and not has_rows(files[name]) and (names := _read_names(files[name])):
            return names
    others = [
        path
        for name, path in files.items()
        if not name.startswith(".")
        and (name.endswith(".names") or name == NOTES or (is_yaml(path) and is_dataset_yaml(path)))
    ]
    found = {path.name: names for path in others if (names := _read_names(path))}
    first = next(iter(found.values()), {})
    if any(names != first for names in found.values()):
        raise UserError(
            f"{folder} has different class names in {' and '.join(found)}. Put the right ones "
            "in a classes.txt there, one on each line."
        )
    return first


def _read_names(path: Path) -> Names:
    """Return the names in a YAML, in Label Studio's notes or in a list, by their numbers."""
    try:
        names = _listed_names(path)
        if not isinstance(names, list | dict):
            raise ValueError("'names' should be a list, or a mapping from numbers")
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        return {
            int(number): parse_name(name, f"name {number}")
            for number, name in pairs
            if not isinstance(name, str) or name.strip()
        }
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(f"Cannot read the class names in {path}: {error}") from error


def _listed_names(path: Path) -> Any:
    """Return a file's names as it has them: a list, or a mapping from numbers."""
    if is_yaml(path):
        names = read_yaml(path).get("names") or []
        if not isinstance(names, str) or not names.endswith((".names", ".txt")):
            return names
        path = path.parent / names
    if path.name.lower() == NOTES:
        notes = read_json(path, MAX_YOLO_BYTES)
        categories = notes.get("categories", []) if isinstance(notes, dict) else []
        return {category["id"]: category["name"] for category in categories}
    return read_text(path, MAX_YOLO_BYTES).splitlines()
