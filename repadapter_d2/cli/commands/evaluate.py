"""Score a trained model, and write a report of where it is wrong."""

import argparse

from ..shared import (
    MODEL_HELP,
    add_inference_arguments,
    add_overrides,
)

EXAMPLE = "output/mine --output output/report"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="RUN", help=MODEL_HELP)
    add("folder", nargs="?", metavar="DIR", help="labelled images (default: the validation split)")
    add("--output", required=True, metavar="OUT", help="a new folder")
    add("--split", choices=["train", "val", "test"], help="the split to score (default: val)")
    add("--against", metavar="OTHER_RUN", help="compare with this model, on the same images")
    add_overrides(parser)
    add_inference_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from ...config.values import parse_overrides
    from ...trained_run import Run

    folder, words = args.folder, args.overrides
    if len(words) % 2 and folder:  # With no DIR, argparse took the first KEY for it.
        folder, words = None, [folder, *words]
    elif len(words) % 2:  # DIR stood after a flag.
        folder, *words = words
    model = Run(args.source, args.device, args.tile)
    model.evaluate(folder, args.output, parse_overrides(words), args.split, args.against)
