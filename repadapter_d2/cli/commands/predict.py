"""Detect objects in images and videos, and write pictures, results or labels to correct."""

import argparse

from ..shared import (
    RUN_HELP,
    add_inference_arguments,
)

EXAMPLE = "output/mine photos/ --output output/pictures"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="RUN", help=RUN_HELP)
    add("images", nargs="+", metavar="SOURCES", help="images, videos or folders")
    add("--output", required=True, metavar="DIR", help="a new folder")
    add("--threshold", type=float, help="the lowest confidence to keep (default: the run's own)")
    add("--labels", choices=["coco", "yolo", "labelme"], help="also write a dataset to correct")
    add("--no-pictures", action="store_true", help="write only the results")
    add_inference_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from ...prelabel.files import predict_files

    predict_files(
        args.source,
        args.images,
        args.output,
        args.threshold,
        labels=args.labels,
        tile=args.tile,
        device=args.device,
        pictures=not args.no_pictures,
    )
