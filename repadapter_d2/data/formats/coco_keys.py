"""Other spellings of COCO's keys, as scripts and tools write them."""

import functools
import re
from typing import Any

SECTIONS = ("images", "annotations", "categories")

#: For the file and for each section's entries: COCO's keys, and other names with only that meaning.
#: Case and punctuation do not count, so `file_name` covers `filename` and `fileName`. `box` is
#: absent because it often holds corners.
SYNONYMS = {
    "file": {
        "images": ["image", "imgs"],
        "annotations": ["annotation", "anns", "annos"],
        "categories": ["category", "classes"],
    },
    "images": {
        "id": ["imageid", "imgid"],
        "file_name": ["file", "path", "filepath", "imagepath", "imagename"],
        "width": ["imagewidth"],
        "height": ["imageheight"],
    },
    "annotations": {
        "id": [],
        "image_id": ["imgid"],
        "category_id": ["catid", "classid"],
        "bbox": [],
        "segmentation": ["segmentations"],
        "keypoints": [],
        "area": [],
        "iscrowd": ["crowd"],
    },
    "categories": {
        "id": ["categoryid", "catid", "classid"],
        "name": ["categoryname", "classname", "label"],
        "keypoints": [],
    },
}


def with_standard_keys(entry: Any, section: str) -> dict[str, Any]:
    """Return a JSON object with each COCO key that it lacks filled in from another spelling.

    Anything but an object gives an empty one. Raise ValueError if two spellings disagree.

    Args:
        section: "file" for the whole document, or the section that `entry` is in.
    """
    if not isinstance(entry, dict):
        return {}
    added = {}
    for standard, (first, *others) in _other_spellings(tuple(entry), section).items():
        for other in others:
            if entry[other] != entry[first]:
                raise ValueError(f"'{standard}' may be '{first}' or '{other}'. Rename one to that")
        added[standard] = entry[first]
    return entry | added if added else entry


@functools.lru_cache(maxsize=256)
def _other_spellings(keys: tuple[str, ...], section: str) -> dict[str, list[str]]:
    """Return, for each of COCO's keys that is not among `keys`, those that stand for it."""
    found = {}
    for standard, synonyms in SYNONYMS[section].items():
        spellings = [
            key for key in keys if _normalize_key(key) in (_normalize_key(standard), *synonyms)
        ]
        if spellings and standard not in keys:
            found[standard] = spellings
    return found


def _normalize_key(key: str) -> str:
    return re.sub(r"[\s_-]", "", key).lower()
