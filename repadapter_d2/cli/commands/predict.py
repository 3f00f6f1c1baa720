"""Detect objects in images and videos, and write pictures, tables or labels to correct."""

import argparse
import sys

from ..shared import RUN_HELP, add_inference_arguments

EXAMPLE = "output/mine photos/ --output output/pictures"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="RUN", help=RUN_HELP)
    add("images", nargs="+", metavar="SOURCES", help="images, videos or folders")
    add("--output", required=True, metavar="DIR", help="a new folder")
    add("--resume", action="store_true", help="go on with a stopped job in that folder")
    add("--threshold", type=float, help="the lowest confidence to keep (default: the run's own)")
    add("--labels", choices=["coco", "yolo", "labelme"], help="also write a dataset to correct")
    add("--every", type=int, default=1, metavar="N", help="take every Nth frame of a video")
    add("--no-pictures", action="store_true", help="write only the results")
    add_inference_arguments(parser)


def run(args: argparse.Namespace) -> int:
    """Return the exit status: 1 if any file failed."""
    from ...prelabel.command import predict_files

    failures = predict_files(
        args.source,
        args.images,
        args.output,
        args.threshold,
        labels=args.labels,
        every=args.every,
        pictures=not args.no_pictures,
        resume=args.resume,
        tile=args.tile,
        device=args.device,
    )
    if not failures:
        return 0
    lines = "".join(f"\n  {path}: {reason}" for path, reason in failures.items())
    message = f"These files failed. Once they are fixed, add --resume to predict on them:{lines}"
    print(message.encode(errors="replace").decode(), file=sys.stderr)
    return 1
