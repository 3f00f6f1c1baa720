"""From a name in a label file to a file on this machine."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from ..problems import Problems
from ..samples import Sample


def fold(name: str) -> str:
    """What Windows and macOS take for the same name."""
    return unicodedata.normalize("NFC", name).casefold()


def walk(folder: Path) -> Iterator[Path]:
    """Files in a fixed order, less hidden ones, archive litter and the output of our own runs."""
    seen = set()
    for parent, children, files in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        is_run = "config.yaml" in files and {"metrics.json", "model.pth", "log.txt"} & set(files)
        is_report = {"report.html", "scores.json"} <= set(files)
        if real in seen or ((is_run or is_report) and Path(parent) != folder):
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(c for c in children if not c.startswith((".", "__MACOSX")))
        yield from (Path(parent, name) for name in sorted(files) if not name.startswith("."))


class Finder:
    """Looks for files in some folders, listing each folder once."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self.folders = folders
        self._listings: dict[Path, dict[str, list[str]]] = {}

    def find(self, name: str, suffixes: Sequence[str] = ("",)) -> list[Path]:
        """The files that fit best: one, unless the name is missing or ambiguous.

        Labels often hold paths from another machine, so leading folders are dropped one at a time.
        """
        for spelling in dict.fromkeys([name, unquote(name)]):
            *parents, base = spelling.replace("\\", "/").split("/")
            wanted = [base + suffix for suffix in suffixes]
            for start in range(len(parents) + 1):
                for folder in self.folders:
                    if found := self._look(folder / "/".join(parents[start:]), wanted):
                        return found
        return []

    def _look(self, folder: Path, wanted: list[str]) -> list[Path]:
        if folder not in self._listings:
            self._listings[folder] = defaultdict(list)
            try:
                for path in sorted(folder.iterdir()):
                    self._listings[folder][fold(path.name)].append(path.name)
            except (OSError, ValueError):
                pass  # most guesses at a folder do not exist
        names = [name for each in wanted for name in self._listings[folder].get(fold(each), [])]
        exact = [name for name in names if name in wanted]
        return [Path(os.path.normpath(folder / name)) for name in exact or names]


def pick_image(
    sample: Sample, found: list[Path], finder: Finder, problems: Problems
) -> Path | None:
    if len(found) == 1:
        return found[0]
    if found:
        names = ", ".join(path.name for path in found)
        problems.refuse("Names that fit several images", f"{sample.where()}: {names}")
    else:
        problems.refuse(f"Missing images (first looked for in {finder.folders[0]})", sample.where())
    return None
