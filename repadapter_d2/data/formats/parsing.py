"""Label files and the values in them. Everything here raises ValueError with the cause."""

import io
import json
import math
import reprlib
import unicodedata
from pathlib import Path
from typing import Any

# COCO's instances_train2017.json has about 0.5 GB.
MAX_JSON_BYTES = 2_000_000_000
MAX_XML_BYTES = 20_000_000
MAX_LIST_BYTES = 100_000_000
MAX_YOLO_BYTES = 20_000_000
# LabelMe can embed the image.
MAX_LABELME_BYTES = 500_000_000

BAD_FILE, BAD_ENTRY = "Label files that cannot be read", "Entries that cannot be read"

FLAGS = {"": False, "none": False, "unspecified": False, "false": False, "no": False}
FLAGS |= {"0": False, "0.0": False, "1": True, "1.0": True, "true": True, "yes": True}


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        if not path.is_file():
            raise ValueError("there is no such file")
        if (size := path.stat().st_size) > limit:
            raise ValueError(f"it has {size / 1e6:,.0f} MB, and the limit is {limit / 1e6:,.0f} MB")
        return path.read_bytes()
    except OSError as error:
        raise ValueError(error.strerror) from error


def read_lines(path: Path, limit: int) -> list[str]:
    content = read_bytes(path, limit)
    try:
        return content.decode(json.detect_encoding(content)).splitlines()
    except UnicodeError as error:
        raise ValueError("it is not UTF-8 or UTF-16 text") from error


def head(path: Path) -> bytes:
    """The start of a file, to tell its kind by: in lower case, and less the zeros of UTF-16."""
    try:
        with path.open("rb") if path.is_file() else io.BytesIO() as file:
            return file.read(4096).replace(b"\0", b"").lower()
    except OSError:
        return b""


def read_json(path: Path, limit: int = MAX_JSON_BYTES) -> Any:
    content = read_bytes(path, limit)
    try:
        return json.loads(content)
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not UTF-8 text (byte {error.start})") from error
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON: {error}") from error


def number(value: Any, field: str) -> float:
    """A finite number, written as a number or as text."""
    try:
        if not isinstance(value, bool) and math.isfinite(result := float(value)):
            return result
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"{field} should hold a number, not {reprlib.repr(value)}")


def flag(value: Any, field: str) -> bool:
    """Yes or no in any usual spelling. Absent means no."""
    if (result := FLAGS.get(str(value).strip().lower())) is None:
        raise ValueError(f"{field} should be 0 or 1, not {reprlib.repr(value)}")
    return result


def text(value: Any, field: str) -> str:
    """A name or id as text, so that 7, 7.0 and "7" are the same."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) not in (str, int, float) or not str(value).strip():
        raise ValueError(f"{field} is missing or empty")
    return unicodedata.normalize("NFC", str(value).strip())


def listed_size(width: Any, height: Any) -> tuple[int, int] | None:
    """None where the labels give no usable size, since the image itself can tell."""
    try:
        size = round(number(width, "width")), round(number(height, "height"))
    except ValueError:
        return None
    return size if min(size) > 0 else None
