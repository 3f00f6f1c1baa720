"""Read a config file and its bases as plain data."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from detectron2.utils.file_io import PathManager

from ..utils.errors import UserError


class ConfigLoader(yaml.SafeLoader):
    """A safe YAML loader that also knows the one Python expression in Detectron2's model zoo."""

    def retinanet_anchor_sizes(self, node: Any) -> list[list[float]]:
        """Compute RetinaNet's anchor expression without running it. Refuse any other code."""
        code = "".join("".join(map(str, self.construct_sequence(node))).split())
        start = re.escape("[[x,x*2**(1.0/3),x*2**(2.0/3)]forxin[")
        if not (match := re.fullmatch(start + r"(\d+(?:,\d+)*)\]\]", code)):
            raise yaml.YAMLError(
                f"it holds code, which is not run; write the values{node.start_mark}"
            )
        return [[x, x * 2 ** (1 / 3), x * 2 ** (2 / 3)] for x in map(int, match[1].split(","))]


ConfigLoader.add_constructor(
    "tag:yaml.org,2002:python/object/apply:eval", ConfigLoader.retinanet_anchor_sizes
)


def read_with_bases(file: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the path and content of each `_BASE_` file, and then of `file` itself."""
    # Detectron2's own reader would merge the files, and run any code in them.
    with PathManager.open(file, "rb") as stream:
        content = yaml.load(stream, ConfigLoader)
    if not isinstance(content, dict):
        raise UserError(f"{file} must hold a YAML mapping of config keys.")
    bases = content.pop("_BASE_", [])
    for base in map(str, bases if isinstance(bases, list) else [bases]):
        local = Path(file).parent / Path(base).expanduser()
        yield from read_with_bases(base if "://" in base else os.path.normpath(local))
    yield file, content
