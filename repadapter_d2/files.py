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
def writing(path: Path) -> Iterator[None]:
    """Name the file in any failure, such as a full disk."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror}. What was saved before is intact."
        ) from error


def write_atomically(path: Path, content: bytes | memoryview | str) -> None:
    # A name may be as long as the file system allows, and text may hold bytes of a name that are
    # not UTF-8. Their escapes are valid JSON.
    partial = path.with_name(f".{path.name[:60]}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(
                    content.encode(errors="backslashreplace")
                    if isinstance(content, str)
                    else content
                )
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder. Choose a new one for --output.")


def write_json(path: Path, content: Any, indent: int | None = 2) -> None:
    write_atomically(path, json.dumps(content, indent=indent, ensure_ascii=False) + "\n")


def serialised(content: Any) -> memoryview:
    """`torch.save` into memory, because on a file it reports a full disk as a corrupt stream."""
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getbuffer()


def save_image(picture: Image.Image, path: Path) -> None:
    buffer = io.BytesIO()
    picture.save(buffer, Image.registered_extensions()[path.suffix.lower()])
    write_atomically(path, buffer.getbuffer())
