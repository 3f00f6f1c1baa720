"""What several commands have in common."""

import argparse
import contextlib
import gc
import importlib
import logging
import sys
from collections.abc import Iterator

RUN_HELP = "a run folder (its best model), a merged folder or a checkpoint"
MODEL_HELP = "a run folder (its best model), a merged folder, a checkpoint or an ONNX export"


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config-file", metavar="YAML", help="a path or a packaged name")
    data_help = "a folder of labelled images; repeat it to train on several"
    add("--data", action="append", metavar="DIR", help=data_help)
    add_overrides(parser)


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE", help="config overrides")


def add_group(parser: argparse.ArgumentParser) -> None:
    text = "keep images together whose paths give the same first group, such as 'patient(\\d+)'"
    parser.add_argument("--group", metavar="REGEX", help=text)


def add_threshold(parser: argparse.ArgumentParser, purpose: str) -> None:
    text = f"{purpose} (default: the run's own). Several CLASS=T set it for those classes"
    parser.add_argument(
        "--threshold", action="append", type=parse_threshold, metavar="[CLASS=]T", help=text
    )


def parse_threshold(word: str) -> tuple[str | None, float]:
    """Return the class's name, or None for all classes, and the number."""
    name, equals, number = word.rpartition("=")
    try:
        return name if equals else None, float(number)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{word!r} is neither a number nor CLASS=T") from None


def add_image_size(parser: argparse.ArgumentParser) -> None:
    text = "the short side to predict at (default: as trained)"
    parser.add_argument("--image-size", type=int, metavar="PX", help=text)


def add_inference_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tile", type=int, metavar="PX", help="detect on tiles of this side (default: as trained)")
    add("--device", help="such as cpu or cuda:1 (default: CUDA if there is any)")


def import_libraries() -> None:
    """Import PyTorch and Detectron2, and hide their objects from the garbage collector.

    They last as long as the process, and looking through them takes a second of each command.
    """
    if "torch" not in sys.modules:
        gc.disable()
        importlib.import_module("detectron2.modeling")
        gc.freeze()
        gc.enable()


@contextlib.contextmanager
def process_settings() -> Iterator[None]:
    """Apply the settings that only a command may make, since they hold for the whole process."""
    import torch

    torch.set_flush_denormal(True)  # Before PyTorch starts its threads, which inherit it.
    logging.captureWarnings(True)
    try:
        yield
    finally:
        logging.captureWarnings(False)
        torch.set_flush_denormal(False)
