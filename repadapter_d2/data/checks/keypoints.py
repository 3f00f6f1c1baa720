"""Check keypoints, and pair the left ones with the right ones."""

import re

import numpy as np

from ..problems import Problems
from ..samples import Split

SIDES = {"left": "right", "right": "left", "l": "r", "r": "l"}


def settle_keypoints(splits: list[Split], problems: Problems) -> list[str]:
    """Put every label's keypoints into Detectron2's form, and return their names."""
    lists = [names for split in splits for names in split.keypoint_names.values()]
    if not lists or any(not isinstance(names, list) or names != lists[0] for names in lists):
        kind = "MODEL.KEYPOINT_ON needs one list of 'keypoints' names in the COCO 'categories'"
        problems.refuse(kind, ", ".join(str(split.source.labels) for split in splits))
        return []
    names = [str(name) for name in lists[0]]
    if len(set(names)) < len(names):
        problems.refuse("Keypoints that share a name", f"{splits[0].source.labels}: {names}")
    for sample in (sample for split in splits for sample in split.samples):
        for label in sample.labels:
            try:
                points = np.array(label.keypoints or [0, 0, 0] * len(names), float)
                points = points.reshape(len(names), 3)
                if not (np.isfinite(points).all() and np.isin(points[:, 2], (0, 1, 2)).all()):
                    raise ValueError
            except (TypeError, ValueError, OverflowError):
                kind = (
                    f"'keypoints' that are not {len(names)} times x, y and a visibility of 0 to 2"
                )
                problems.refuse(kind, sample.where(label))
                continue
            label.keypoints = (
                (points + np.array([0.5, 0.5, 0])).ravel().tolist()
            )  # COCO counts pixels.
    if not mirror_pairs(names):
        kind = "Keypoints with no left and right in their names, which a flip will not swap"
        problems.warn(kind, "if some mirror others, set INPUT.RANDOM_FLIP none")
    return names


def mirror_pairs(names: list[str]) -> list[tuple[str, str]]:
    """Names that differ only in a word: left and right, or l and r."""

    def words(name: str) -> list[str]:
        return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W_]", name)]

    by_words = {tuple(words(name)): name for name in names}
    mirrors = ((name, by_words.get(tuple(SIDES.get(w, w) for w in words(name)))) for name in names)
    return [(name, mirror) for name, mirror in mirrors if mirror and name < mirror]
