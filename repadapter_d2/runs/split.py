"""Store which images a model was trained and validated on.

A model's file holds only hashes and fingerprints, since it may be shared. The images' paths are in
the run folder's split.json.
"""

import base64
import json
from pathlib import Path
from typing import Any

from ..data.checks.copies import ImageId
from ..data.fingerprints import DIGEST_BYTES, FINGERPRINT
from ..data.splitting import ImageSplit
from ..utils.errors import UserError
from ..utils.files import write_json
from ..utils.logs import logger

FORMAT = 1


def encode_split(split: ImageSplit | None) -> dict[str, Any] | None:
    """Return the split as a model's file stores it."""
    if split is None:
        return None
    return {"format": FORMAT, "train": _encode(split.train), "val": _encode(split.val)}


def decode_split(content: dict[str, Any] | None) -> ImageSplit | None:
    """Return the split that `encode_split` stored, or None for a model that has none."""
    if content is None:
        return None
    if content["format"] > FORMAT:
        raise UserError("The model was saved by a newer repadapter_d2. Upgrade to open it.")
    return ImageSplit(_decode(content["train"]), _decode(content["val"]))


def _encode(images: tuple[ImageId, ...]) -> str:
    # One string, since the safe loading of a list of 100,000 would take seconds.
    return base64.b64encode(b"".join(x.digest + x.fingerprint for x in images)).decode()


def _decode(text: str) -> tuple[ImageId, ...]:
    content, size = base64.b64decode(text), DIGEST_BYTES + FINGERPRINT.itemsize
    entries = (content[start : start + size] for start in range(0, len(content), size))
    return tuple(ImageId(entry[:DIGEST_BYTES], entry[DIGEST_BYTES:]) for entry in entries)


def write_split_file(path: Path, split: ImageSplit) -> None:
    """List the files of the training and validation images, where they are known."""

    def entries(images: tuple[ImageId, ...]) -> list[dict[str, str]]:
        return [{"file": str(x.path), "digest": x.digest.hex()} for x in images if x.path]

    write_json(path, {"format": FORMAT, "train": entries(split.train), "val": entries(split.val)})


def add_paths(split: ImageSplit, split_file: Path) -> ImageSplit:
    """Return the split with the paths that `split_file` lists, if it exists."""
    if not split_file.is_file():
        return split
    try:
        content = json.loads(split_file.read_bytes())
        paths = {x["digest"]: Path(x["file"]) for x in content["train"] + content["val"]}
    except (ValueError, KeyError, TypeError):
        logger.warning(f"Ignoring {split_file}, which is damaged.")
        return split

    def located(images: tuple[ImageId, ...]) -> tuple[ImageId, ...]:
        return tuple(image._replace(path=paths.get(image.digest.hex())) for image in images)

    return ImageSplit(located(split.train), located(split.val))
