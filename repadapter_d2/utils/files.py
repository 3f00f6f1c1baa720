"""Writing files so that a kill or a full disk never leaves half of one."""

import contextlib
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from .errors import UserError


@contextlib.contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    """Turn an OSError, such as a full disk, into a UserError that names `path`."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror}. What was saved before is intact."
        ) from error


def write_atomically(path: Path, content: bytes | memoryview | str) -> None:
    """Write a temporary file and rename it to `path`, creating the folder if needed."""
    if isinstance(content, str):
        # Text may hold a file name that is not valid UTF-8. These escapes are valid JSON.
        content = content.encode(errors="backslashreplace")
    # Shortened, since the name may already be as long as the file system allows.
    partial = path.with_name(f".{path.name[:60]}.partial")
    with report_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def require_empty(folder: Path) -> None:
    """Refuse an output folder that already holds anything."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder. Choose a new one for --output.")


def write_json(path: Path, content: Any, indent: int | None = 2) -> None:
    write_atomically(path, json.dumps(content, indent=indent, ensure_ascii=False) + "\n")


def save_to_bytes(content: Any) -> memoryview:
    """Return what `torch.save` would write."""
    # Saving straight to a file would report a full disk as a corrupt stream.
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getbuffer()


def save_image(picture: Image.Image, path: Path) -> None:
    """Write an image atomically, in the format that the path's suffix names."""
    buffer = io.BytesIO()
    picture.save(buffer, Image.registered_extensions()[path.suffix.lower()])
    write_atomically(path, buffer.getbuffer())
