"""Draw detections and labels on images."""

import colorsys
import contextlib
import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager, ft2font
from PIL import Image, ImageDraw, ImageFont

# Pillow's built-in font has Latin letters only.
FONT = Path(matplotlib.get_data_path()) / "fonts" / "ttf" / "DejaVuSans.ttf"
#: The longest side of a picture in a contact sheet.
SHEET_PICTURE_SIDE = 512
#: How much of a mask's colour covers the image, out of 255.
MASK_OPACITY = 115


def draw_detections(image: Image.Image, instances: Any, classes: list[str]) -> Image.Image:
    """Return a copy of an RGB image with the masks, boxes and class names of `Instances`."""
    picture = draw_masks(image, instances)
    # The text is small enough for the objects, which may be tiny beside the image.
    object_side = float(instances.pred_boxes.area().sqrt().median()) if len(instances) else 0
    text_size = max(10, min(min(image.size) // 40, int(object_side / 2)))
    draw_boxes(picture, instances, line_width=max(1, text_size // 7))
    has_scores = instances.has("scores")
    # The most confident come last, so that their names lie on top.
    order = instances.scores.argsort().tolist() if has_scores else range(len(instances))
    for i in order:
        suffix = f" {instances.scores[i]:.0%}" if has_scores else ""
        tag = name_tag(classes, int(instances.pred_classes[i]), text_size, suffix)
        x, y = instances.pred_boxes.tensor[i, :2].int().tolist()
        picture.paste(tag, (max(0, min(x, image.width - tag.width)), max(0, y - tag.height)))
    return picture


def draw_labels(image: Image.Image, instances: Any, classes: list[str]) -> Image.Image:
    """Return an image at a contact sheet's size with its labels, named only where there is room.

    A name stands above its box, and covers no object and no other name. Where one is left out,
    the box's colour tells the class: see `with_legend`.
    """
    scale = SHEET_PICTURE_SIDE / max(image.size)
    width, height = (max(1, round(side * scale)) for side in image.size)
    picture = draw_masks(image, instances).resize((width, height))
    draw_boxes(picture, instances, line_width=1, scale=scale)
    boxes = (instances.pred_boxes.tensor * scale).int().clamp(min=0).tolist()
    is_taken = np.zeros((height, width), bool)
    for x0, y0, x1, y1 in boxes:
        is_taken[y0:y1, x0:x1] = True
    for (x, y, _, _), index in zip(boxes, instances.pred_classes.tolist(), strict=True):
        tag = name_tag(classes, index, 11)
        left, top = min(x, width - tag.width), y - tag.height
        place = np.s_[top:y, left : left + tag.width]
        if left >= 0 and top >= 0 and not is_taken[place].any():
            picture.paste(tag, (left, top))
            is_taken[place] = True
    return picture


def draw_masks(image: Image.Image, instances: Any) -> Image.Image:
    """Return a copy of the image with each mask tinted in its class's colour."""
    picture = image.copy()
    if not instances.has("pred_masks"):
        return picture
    masks = instances.pred_masks
    for i, index in enumerate(instances.pred_classes.tolist()):
        corner, patch = masks.patch(i) if hasattr(masks, "patch") else ((0, 0), masks[i].numpy())
        if patch.size:
            opacity = Image.fromarray(patch.view("uint8") * MASK_OPACITY)
            picture.paste(class_colour(index), corner, opacity)
    return picture


def draw_boxes(picture: Image.Image, instances: Any, line_width: int, scale: float = 1) -> None:
    """Draw the boxes and keypoints on a picture that is `scale` times the size of their image."""
    pen = ImageDraw.Draw(picture)
    for i, index in enumerate(instances.pred_classes.tolist()):
        colour = class_colour(index)
        box = (instances.pred_boxes.tensor[i] * scale).tolist()
        pen.rectangle(box, outline=colour, width=line_width)
        if instances.has("pred_keypoints"):
            for x, y, confidence in instances.pred_keypoints[i].tolist():
                if confidence > 0:  # A label has 0 for a keypoint that is not marked.
                    circle = (x * scale, y * scale, 1 + 1.5 * line_width)
                    pen.regular_polygon(circle, 8, fill=colour, outline="black")


def name_tag(classes: list[str], index: int, text_size: int, suffix: str = "") -> Image.Image:
    """Return a class's name on its colour, and with its number if no font has all its letters."""
    font, has_all_letters = font_for(classes[index], text_size)
    text = (classes[index] if has_all_letters else f"#{index} {classes[index]}") + suffix
    text = " ".join(text.split())
    _, _, width, height = font.getbbox(text)
    tag = Image.new("RGB", (math.ceil(width) + 2, math.ceil(height) + 1), class_colour(index))
    ImageDraw.Draw(tag).text((1, 0), text, fill="black", font=font)
    return tag


@functools.lru_cache(maxsize=1024)
def font_for(name: str, size: int) -> tuple[ImageFont.FreeTypeFont, bool]:
    """Return a font for a name, and whether it has all of the name's letters."""
    file = font_file(frozenset(ord(letter) for letter in name + "0%" if letter.isprintable()))
    return ImageFont.truetype(file or FONT, size), file is not None


@functools.lru_cache(maxsize=1024)
def font_file(code_points: frozenset[int]) -> str | None:
    """Return the path of an installed font that has all of these characters, or None."""

    def candidates() -> Iterator[str]:
        yield str(FONT)
        yield from sorted(font_manager.findSystemFonts(), key=lambda x: ("Regular" not in x, x))

    for file in candidates():
        with contextlib.suppress(OSError, RuntimeError):
            font = ft2font.FT2Font(file)
            if font.scalable and all(map(font.get_char_index, code_points)):
                return file
    return None


def contact_sheet(pictures: list[Image.Image], columns: int = 4) -> Image.Image:
    """Return the pictures in rows, shrunk to a width of at most SHEET_PICTURE_SIDE each."""
    width, height = (max(sides) for sides in zip(*(each.size for each in pictures), strict=True))
    sheet = Image.new("RGB", (columns * width, math.ceil(len(pictures) / columns) * height))
    for index, picture in enumerate(pictures):
        sheet.paste(picture, (index % columns * width, index // columns * height))
    sheet.thumbnail((SHEET_PICTURE_SIDE * columns, sheet.height))
    return sheet


def with_legend(sheet: Image.Image, classes: list[str], shown: list[int]) -> Image.Image:
    """Return the sheet with the names of the `shown` classes below it, each on its colour."""
    gap, row_height = 8, 28
    x, y, places = gap, sheet.height + gap, []
    for index in shown:
        tag = name_tag(classes, index, 18)
        if x > gap and x + tag.width > sheet.width:
            x, y = gap, y + row_height
        places.append((tag, (x, y)))
        x += tag.width + gap
    picture = Image.new("RGB", (sheet.width, y + row_height))
    picture.paste(sheet)
    for tag, place in places:
        picture.paste(tag, place)
    return picture


def class_colour(index: int) -> tuple[int, int, int]:
    """Return a light colour. The hues are a golden angle apart, so neighbouring classes differ."""
    red, green, blue = colorsys.hsv_to_rgb(index * 0.382 % 1, 0.6, 255)
    return int(red), int(green), int(blue)
