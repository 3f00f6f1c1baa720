"""List a dataset's files, and find the file that a label file names."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from ...utils.output_marker import is_own_output
from ..problems import Problems
from ..samples import Sample

#: What macOS adds to an archive, and hidden files and folders.
SKIPPED_PREFIXES = (".", "__MACOSX")


def walk(folder: Path, own_outputs: list[Path] | None = None) -> Iterator[Path]:
    """Yield the files below `folder` in a fixed order, except hidden ones and our own output.

    Args:
        own_outputs: receives the output folders that were skipped. `folder` itself never is.
    """
    seen = set()
    for parent, children, files in os.walk(folder, followlinks=True):
        is_output = Path(parent) != folder and is_own_output(files)
        if is_output and own_outputs is not None:
            own_outputs.append(Path(parent))
        real_path = os.path.realpath(parent)
        if is_output or real_path in seen:
            children.clear()
            continue
        seen.add(real_path)
        children[:] = sorted(name for name in children if not name.startswith(SKIPPED_PREFIXES))
        yield from (Path(parent, name) for name in sorted(files) if not name.startswith("."))


def subfolders(folder: Path) -> list[Path]:
    """Return the folders directly in `folder`, except hidden ones and our own output."""
    children = [path for path in list_folder(folder) if not path.name.startswith(SKIPPED_PREFIXES)]
    return [
        path
        for path in children
        if path.is_dir() and not is_own_output([each.name for each in list_folder(path)])
    ]


def list_folder(folder: Path) -> list[Path]:
    """Return what a folder holds, or nothing if it does not exist or cannot be listed."""
    try:
        return sorted(folder.iterdir())
    except (OSError, ValueError):
        return []


def comparable_name(name: str) -> str:
    """Return a file name without its case, Unicode form and padding, which tools may change."""
    return unicodedata.normalize("NFC", name).casefold().strip()


class FileFinder:
    """Looks for files in some folders, listing each folder once."""

    def __init__(self, folders: Sequence[Path] = ()) -> None:
        self.folders = folders
        #: For each folder, the names of its files by their `comparable_name`.
        self._listings: dict[Path, dict[str, list[str]]] = {}

    def find(self, name: str, suffixes: Sequence[str] = ("",)) -> list[Path]:
        """Return the files that best fit `name` plus one of `suffixes`.

        That is one file, unless the name is missing or ambiguous. The name is tried as it is, then
        as a Windows path and as a URL. Labels often hold paths from another machine, so leading
        folders are dropped one at a time.
        """
        texts = (name, name.strip(), unquote(name.strip()))
        spellings = [each for text in texts for each in (text, text.replace("\\", "/"))]
        paths = [spelling.split("/") for spelling in dict.fromkeys(spellings)]
        for dropped in range(max(map(len, paths))):
            for *parents, base in (parts[dropped:] for parts in paths if len(parts) > dropped):
                wanted = [base + suffix for suffix in suffixes]
                for folder in self.folders:
                    if found := self.find_in(folder / "/".join(parents), wanted):
                        return found
        return []

    def assign_image(self, sample: Sample, found: list[Path], problems: Problems) -> None:
        """Set the sample's path to the one image that was found, or refuse the sample."""
        if len(found) == 1:
            sample.path = found[0]
        elif found:
            refuse_ambiguous_image(problems, sample.where(), found)
        else:
            problems.refuse(
                f"Missing images (first looked for in {self.folders[0]})",
                sample.where(),
                "Restore them, remove their labels, or give their folder as "
                "DATASETS.TRAIN_IMAGES or DATASETS.VAL_IMAGES.",
            )

    def find_in(self, folder: Path, wanted: list[str]) -> list[Path]:
        """Return the folder's files with exactly one of the names, or else with nearly one."""
        if folder not in self._listings:
            self._listings[folder] = defaultdict(list)
            for path in list_folder(folder):
                self._listings[folder][comparable_name(path.name)].append(path.name)
        listing = self._listings[folder]
        names = [name for each in wanted for name in listing.get(comparable_name(each), [])]
        exact = [name for name in names if name in wanted]
        return [Path(os.path.normpath(folder / name)) for name in exact or names]


def refuse_ambiguous_image(problems: Problems, where: str, images: Sequence[Path]) -> None:
    """Record that some labels may belong to any of several images."""
    problems.refuse(
        "Names that fit several images",
        f"{where}: {', '.join(path.name for path in images)}",
        "Rename or remove all but one of the images.",
    )
