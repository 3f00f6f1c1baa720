"""Detect in a video, a frame at a time."""

import contextlib
import json
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..predict.model import coco_results
from ..predict.predictor import Predictor
from ..utils.drawing import draw_detections
from ..utils.errors import UserError
from ..utils.progress import ProgressBar

VIDEO_SUFFIXES = (".mp4", ".mov", ".avi", ".mkv", ".webm", ".m4v", ".mpg", ".mpeg", ".wmv")
#: Not playlists, which would make FFmpeg open other files and addresses.
CONTAINERS = "mov,avi,matroska,mpeg,mpegts,mpegvideo,asf"


def predict_video(
    predictor: Predictor, path: Path, output: Path, threshold: float, pictures: bool
) -> None:
    """Write `output` and, beside it, a .jsonl file with a line for each frame."""
    try:
        import av
    except ImportError:
        raise UserError("Video needs one more package: pip install av") from None
    output.parent.mkdir(parents=True, exist_ok=True)
    try:
        with contextlib.ExitStack() as stack:
            video = stack.enter_context(
                av.open(str(path.absolute()), options={"format_whitelist": CONTAINERS})
            )
            if not video.streams.video:
                raise UserError("It holds no video.")
            stream, writer = video.streams.video[0], None
            lines = stack.enter_context(output.with_suffix(".jsonl").open("w"))
            frames = ProgressBar(video.decode(stream), "Frames", stream.frames or None)
            for number, frame in enumerate(frames):
                # Phones record sideways, and say so.
                pixels = np.rot90(
                    frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)
                ).copy()
                found = predictor.inference_model(pixels)
                entries = [
                    {**x, "category_name": predictor.classes[x["category_id"]]}
                    for x in coco_results(found, number)
                ]
                print(
                    json.dumps({"frame": number, "time": frame.time, "detections": entries}),
                    file=lines,
                )
                if pictures:
                    rate = Fraction(str(stream.average_rate or 25))
                    writer = writer or stack.enter_context(Writer(av, output, pixels.shape, rate))
                    sure = found[found.scores >= threshold]
                    writer.add(draw_detections(Image.fromarray(pixels), sure, predictor.classes))
    except av.FFmpegError as error:
        raise UserError(f"It cannot be read as a video: {error.strerror}") from error


class Writer(contextlib.AbstractContextManager):
    def __init__(self, av: Any, path: Path, shape: tuple[int, ...], rate: Fraction) -> None:
        self.av, self.file = av, av.open(str(path.absolute()), "w")
        codec = "libx264" if "libx264" in av.codecs_available else "mpeg4"
        self.stream = self.file.add_stream(codec, rate=rate.limit_denominator(1001))
        # These codecs take even sides only.
        self.stream.height, self.stream.width = (side + side % 2 for side in shape[:2])

    def add(self, picture: Image.Image) -> None:
        self.file.mux(self.stream.encode(self.av.VideoFrame.from_image(picture)))

    def __exit__(self, *_: object) -> None:
        self.file.mux(self.stream.encode())
        self.file.close()
