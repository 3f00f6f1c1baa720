"""Draw detections on an image."""

import colorsys
import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import font_manager, ft2font
from PIL import Image, ImageDraw, ImageFont

# Pillow's built-in font has Latin letters only.
FONT = Path(matplotlib.get_data_path()) / "fonts" / "ttf" / "DejaVuSans.ttf"


def draw_detections(image: Image.Image, found: Any, classes: list[str]) -> Image.Image:
    """A copy of an RGB image with the masks, boxes and labels of Detectron2 `Instances`."""
    picture = image.copy()
    colours = [colour(index) for index in found.pred_classes.tolist()]
    masks = found.get_fields().get("pred_masks")
    for i, fill in enumerate(colours if masks is not None else []):
        corner, patch = masks.patch(i) if hasattr(masks, "patch") else ((0, 0), masks[i].numpy())
        if patch.size:
            picture.paste(fill, corner, Image.fromarray(patch.view("uint8") * 115))
    pen = ImageDraw.Draw(picture)
    # Small enough for the objects, which may be tiny beside the image.
    typical = float(found.pred_boxes.area().sqrt().median()) if len(found) else 0
    size = max(10, min(min(image.size) // 40, int(typical / 2)))
    # The surest last, so that their labels lie on top. True objects have no scores.
    scored = found.has("scores")
    for i in found.scores.argsort().tolist() if scored else range(len(found)):
        box = found.pred_boxes.tensor[i].tolist()
        index = int(found.pred_classes[i])
        font, complete = font_for(classes[index], size)
        label = classes[index] if complete else f"#{index} {classes[index]}"
        label += f" {found.scores[i]:.0%}" if scored else ""
        _, _, width, height = pen.textbbox((0, 0), label, font)
        x, y = max(0, min(box[0], image.width - width)), max(0, box[1] - height)
        pen.rectangle(box, outline=colours[i], width=max(1, size // 7))
        for left, top, _ in found.pred_keypoints[i].tolist() if found.has("pred_keypoints") else []:
            pen.regular_polygon((left, top, size / 4), 8, fill=colours[i], outline="black")
        pen.rectangle((x, y, x + width, y + height), fill=colours[i])
        pen.text((x, y), label, fill="black", font=font)
    return picture


@functools.lru_cache(maxsize=1024)
def font_for(name: str, size: int) -> tuple[ImageFont.FreeTypeFont, bool]:
    """A font with all of the name's letters if one is installed, and whether one is."""
    file = font_file(frozenset(ord(letter) for letter in name + "0%" if letter.isprintable()))
    return ImageFont.truetype(file or FONT, size), file is not None


@functools.lru_cache(maxsize=1024)
def font_file(letters: frozenset[int]) -> str | None:
    def candidates() -> Iterator[str]:
        yield str(FONT)
        yield from sorted(font_manager.findSystemFonts(), key=lambda x: ("Regular" not in x, x))

    for file in candidates():
        with contextlib.suppress(OSError, RuntimeError):
            font = ft2font.FT2Font(file)
            if font.scalable and all(map(font.get_char_index, letters)):
                return file
    return None


def contact_sheet(pictures: list[Image.Image], across: int = 4) -> Image.Image:
    """The pictures in rows, at one scale and no more than 512 px each."""
    width, height = (max(sides) for sides in zip(*(each.size for each in pictures), strict=True))
    sheet = Image.new("RGB", (across * width, -(-len(pictures) // across) * height))
    for index, picture in enumerate(pictures):
        sheet.paste(picture, (index % across * width, index // across * height))
    sheet.thumbnail((512 * across, sheet.height))
    return sheet


def colour(index: int) -> tuple[int, int, int]:
    """Light hues a golden angle apart, so that neighbouring classes differ."""
    red, green, blue = colorsys.hsv_to_rgb(index * 0.382 % 1, 0.6, 255)
    return int(red), int(green), int(blue)
