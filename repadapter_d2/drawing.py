"""Draw detections on an image."""

import colorsys
from pathlib import Path
from typing import Any

import matplotlib
from PIL import Image, ImageDraw, ImageFont

# Pillow's built-in font has Latin letters only.
FONT = Path(matplotlib.get_data_path()) / "fonts" / "ttf" / "DejaVuSans.ttf"


def draw_detections(image: Image.Image, found: Any, classes: list[str]) -> Image.Image:
    """A copy of an RGB image with the masks, boxes and labels of Detectron2 `Instances`."""
    picture = image.copy()
    colours = [colour(index) for index in found.pred_classes.tolist()]
    if found.has("pred_masks"):
        for mask, fill in zip(found.pred_masks, colours, strict=True):
            picture.paste(fill, mask=Image.fromarray((mask.byte() * 115).numpy()))
    pen = ImageDraw.Draw(picture)
    font = ImageFont.truetype(FONT, max(10, min(image.size) // 40))
    # The surest last, so that their labels lie on top. True objects have no scores.
    scored = found.has("scores")
    for i in found.scores.argsort().tolist() if scored else range(len(found)):
        box = found.pred_boxes.tensor[i].tolist()
        label = classes[found.pred_classes[i]] + (f" {found.scores[i]:.0%}" if scored else "")
        _, _, width, height = pen.textbbox((0, 0), label, font)
        x, y = max(0, min(box[0], image.width - width)), max(0, box[1] - height)
        pen.rectangle(box, outline=colours[i], width=max(1, min(image.size) // 300))
        for left, top, _ in found.pred_keypoints[i].tolist() if found.has("pred_keypoints") else []:
            pen.regular_polygon((left, top, font.size / 4), 8, fill=colours[i], outline="black")
        pen.rectangle((x, y, x + width, y + height), fill=colours[i])
        pen.text((x, y), label, fill="black", font=font)
    return picture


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
