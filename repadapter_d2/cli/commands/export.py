"""Merge a trained model, verify the result and write it for deployment."""

import argparse

from ..shared import (
    RUN_HELP,
)

EXAMPLE = "output/mine --format onnx"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    formats = ["detectron2", "torchvision", "torchscript", "onnx"]
    add("source", metavar="RUN", help=RUN_HELP)
    add("--format", choices=formats, default="detectron2")
    add("--output", metavar="DIR", help="a new folder (default: one in the run folder)")
    add("--config-file", metavar="YAML", help="only for another trainer's checkpoint")
    add("--device", default="cpu", help="where a TorchScript file is to run (default: cpu)")
    add("--int8", action="store_true", help="quantise an ONNX file, and measure what that costs")


def run(args: argparse.Namespace) -> None:
    from ...export.formats import export_model

    folder = export_model(
        args.source, args.format, args.output, args.config_file, args.device, args.int8
    )
    print("Wrote", folder)
