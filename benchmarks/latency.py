"""Time a run's model on the CPU: stock Detectron2, ONNX and INT8, from decoded pixels to boxes.

    python benchmarks/latency.py RUN IMAGE... [--onnx OTHER.onnx]

Any other ONNX file is timed without resizing or postprocessing, on the images at its input's size.
Where that is not fixed, they keep their own.

Last, `repadapter predict` runs on all images through the INT8 folder, with no pictures. It is timed
from start to exit, beside the bare graph on the same images, read and resized beforehand.
"""

import argparse
import importlib.util
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor
from PIL import Image

from repadapter_d2 import Run
from repadapter_d2.data.images.reading import read_rgb
from repadapter_d2.standalone.onnx_graph import RUNTIMES, OnnxGraph, open_onnxruntime
from repadapter_d2.standalone.pipeline import channels_first
from repadapter_d2.standalone.resizing import resize_for_model

THREADS, CPU = torch.get_num_threads(), ["CPUExecutionProvider"]
#: The models are compared on at most this many of the images.
COMPARED_IMAGES = 24


def other_model(path, images):
    """Return a function that runs an ONNX file with one (..., 3, H, W) input, and its inputs."""
    session = open_onnxruntime(path.read_bytes(), THREADS, CPU)
    (image_input,) = session.get_inputs()
    height, width = image_input.shape[-2:]
    if isinstance(height, int) and isinstance(width, int):
        images = [np.array(Image.fromarray(rgb).resize((width, height))) for rgb in images]
    inputs = [channels_first(rgb, "RGB") for rgb in images]
    if len(image_input.shape) == 4:  # Such models take values from 0 to 1.
        inputs = [pixels[None] / 255 for pixels in inputs]
    return lambda pixels: session.run(None, {image_input.name: pixels}), inputs


def time_predict(export, files, cfg):
    """Print the images a second of `predict` through an export's folder, and of its bare graph."""
    graph, seconds = OnnxGraph((export / "model.onnx").read_bytes(), threads=THREADS), 0
    sizes = cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST
    for rgb in [resize_for_model(read_rgb(file), *sizes) for file in files]:
        pixels, start = channels_first(rgb, cfg.INPUT.FORMAT), time.perf_counter()
        graph(pixels)
        seconds += time.perf_counter() - start
    command = [sys.executable, "-m", "repadapter_d2", "predict", export, *files, "--no-pictures"]
    start = time.perf_counter()
    subprocess.run([*command, "--output", export.parent / "results"], check=True)
    whole, bare = len(files) / (time.perf_counter() - start), len(files) / seconds
    print(f"predict: {whole:.1f} images a second, {whole / bare:.2f} of the graph's {bare:.1f}")


def measure(args, scratch):
    cfg = get_cfg()
    cfg.merge_from_file(f"{args.run}/merged_best/config.yaml")
    cfg.MODEL.WEIGHTS = f"{args.run}/merged_best/model.pth"
    images = [
        read_rgb(file) for file in args.images[:: math.ceil(len(args.images) / COMPARED_IMAGES)]
    ]
    models = {"stock": (DefaultPredictor(cfg), [rgb[..., ::-1] for rgb in images])}
    inputs = [channels_first(rgb, cfg.INPUT.FORMAT) for rgb in images]
    for precision in ("float32", "int8"):
        export = Run(args.run).export("onnx", scratch / precision, int8=precision == "int8")
        content = (export / "model.onnx").read_bytes()
        for runtime in filter(importlib.util.find_spec, RUNTIMES):
            models[f"{precision}, {runtime}"] = OnnxGraph(content, runtime, THREADS, CPU), inputs
    reference = str(args.onnx or "stock")
    if args.onnx:
        models[reference] = other_model(args.onnx, images)

    seconds = {name: [] for name in models}
    # In turns of all images: after each call a runtime's threads spin, and would slow the next.
    for name, (model, inputs) in [*models.items()] * 5:
        for image in inputs:
            start = time.perf_counter()
            model(image)
            seconds[name].append(time.perf_counter() - start)
    print(f"{THREADS} threads. Each ratio is the median over the images, to {reference}.")
    for name, own in seconds.items():
        ratio = np.median(np.divide(own, seconds[reference]))
        print(f"{name:21}{1000 * np.median(own):5.0f} ms  {ratio:.2f}")
    time_predict(scratch / "int8", args.images, cfg)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("images", nargs="+")
    parser.add_argument("--onnx", type=Path, help="give the times as ratios to this file's")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure(args, Path(scratch))


if __name__ == "__main__":
    main()
