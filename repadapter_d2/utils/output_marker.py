"""Mark the folders that we write, so that they are not taken for the user's images or labels."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from .errors import UserError
from .files import write_json

#: Hidden, so that it moves with its folder but is not copied along with the folder's files.
MARKER = ".repadapter-output.json"
FORMAT_VERSION = 1


def write_marker(folder: Path, kind: str, **details: Any) -> None:
    """Mark `folder` as our output of some `kind`, such as "predict" or "prelabels"."""
    content = {"format_version": FORMAT_VERSION, "kind": kind, **details}
    write_json(folder / MARKER, content, indent=None)


def read_marker(folder: Path) -> dict[str, Any]:
    """Return what `write_marker` stored in `folder`, or {} if it has no marker."""
    path = folder / MARKER
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
        is_newer = content["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged. Restore it from a copy, or delete it.") from error
    if is_newer:
        raise UserError(f"{path} was written by a newer repadapter_d2. Upgrade to read it.")
    return content


def is_own_output(file_names: Collection[str]) -> bool:
    """Return whether a folder with these files is this package's output."""
    names = set(file_names)
    # Runs, merged folders and reports are known by their files, so those without a marker are too.
    is_run = "config.yaml" in names and bool({"metrics.json", "model.pth", "log.txt"} & names)
    is_report = {"report.html", "scores.json"} <= names
    return MARKER in names or is_run or is_report
