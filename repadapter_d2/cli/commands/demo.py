"""Train Mask R-CNN on generated scenes, merge it and run it in stock Detectron2."""

import argparse

from ..shared import add_overrides

EXAMPLE = "--output output/demo"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", metavar="DIR", help="default: output/demo, numbered if taken")
    add_overrides(parser)


def run(args: argparse.Namespace) -> None:
    from ...demo import run_demo

    run_demo(args.output, args.overrides)
