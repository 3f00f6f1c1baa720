"""Train several methods and seeds on your data, and tabulate their AP."""

import argparse

from ..shared import add_config_arguments

EXAMPLE = (
    "--config-file custom/faster_rcnn_R_18_FPN.yaml --data my_data "
    "--methods rep_adapter finetune --seeds 1 2 3"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_config_arguments(parser, config_required=True)
    methods = ["rep_adapter", "finetune"]
    add("--methods", nargs="+", default=methods, help="each as NAME or NAME:KEY=VALUE,...")
    add("--seeds", nargs="+", default=["1", "2", "3"], help="each method trains once per seed")
    add("--images", type=int, default=0, metavar="K", help="train on K images")
    add("--output", metavar="DIR", help="default: OUTPUT_DIR/compare")


def run(args: argparse.Namespace) -> None:
    from ...compare import compare_methods

    methods, after_methods = split_off_overrides(args.methods)
    seeds, after_seeds = split_off_overrides(args.seeds)
    overrides = [*args.overrides, *after_methods, *after_seeds]
    if args.images:
        overrides += ["DATASETS.MAX_TRAIN_IMAGES", args.images]
    compare_methods(args.config_file, overrides, args.data, methods, seeds, args.output)


def split_off_overrides(words: list[str]) -> tuple[list[str], list[str]]:
    """Split a flag's values from the KEY VALUE pairs after them, which argparse gave it too."""
    first_key = next((index for index, word in enumerate(words) if word.isupper()), len(words))
    return words[:first_key], words[first_key:]
