"""The command line: arguments in, messages and an exit status out."""

import argparse
import contextlib
import functools
import importlib.util
import json
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from .errors import Interrupted, UserError

NO_DETECTRON2 = (
    "Detectron2 is not installed: run `make env` in this project's checkout, or "
    "`conda install -c conda-forge detectron2`."
)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="repadapter",
        description="Transfer a pretrained ResNet in Detectron2, and deploy it as a plain one.",
        epilog="example: repadapter demo",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Any, example: str) -> Any:
        sub = commands.add_parser(
            run.__name__,
            help=run.__doc__,
            description=run.__doc__,
            epilog=f"example:\n  repadapter {run.__name__} {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        sub.set_defaults(run=run)
        return sub.add_argument

    def config_arguments(add: Any, required: bool = True) -> None:
        add("--config-file", required=required, metavar="YAML", help="a path, or a packaged name")
        add("--data", metavar="DIR", help="a COCO, VOC, YOLO or LabelMe folder")
        add("overrides", nargs="*", metavar="KEY VALUE", help="config overrides")

    def inference_arguments(add: Any) -> None:
        add("--tile", type=int, metavar="PIXELS", help="detect on tiles (default: as trained)")
        add("--device", help="such as cpu or cuda:1 (default: CUDA if there is any)")

    custom = "--config-file custom/faster_rcnn_R_18_FPN.yaml --data my_data"
    add = command(train, "--data my_data --minutes 10 OUTPUT_DIR output/mine")
    config_arguments(add, required=False)
    add("--minutes", type=float, help="fit the schedule to this much time")
    add("--tile", type=int, metavar="PIXELS", help="train on crops of this side; score on tiles")
    add("--resume", action="store_true", help="go on with the run in OUTPUT_DIR")
    add("--eval-only", action="store_true", help="score the run, or the MODEL.WEIGHTS given here")
    add("--num-gpus", type=int, default=1, help="devices a machine (processes, on a CPU)")
    add("--num-machines", type=int, default=1)
    add("--machine-rank", type=int, default=0)
    add("--dist-url", default="auto", help="tcp://HOST:PORT of the first machine")

    add = command(export, "output/mine --format onnx")
    add("source", metavar="RUN_OR_CHECKPOINT")
    add(
        "--format",
        choices=["detectron2", "torchvision", "torchscript", "onnx"],
        default="detectron2",
    )
    add("--output", metavar="DIR", help="a new folder (default: one beside the checkpoint)")
    add("--config-file", metavar="YAML", help="only for another trainer's checkpoint")
    add("--device", default="cpu", help="where a TorchScript file is to run (default: cpu)")
    add("--int8", action="store_true", help="quantise an ONNX file, and measure what that costs")

    add = command(evaluate, "output/mine --output output/report")
    add("source", metavar="RUN", help="a run folder, a merged/ folder or a checkpoint")
    add("folder", nargs="?", metavar="DIR", help="labelled images (default: the validation split)")
    add("--output", required=True, metavar="OUT", help="a new folder")
    add("overrides", nargs="*", metavar="KEY VALUE", help="config overrides")
    inference_arguments(add)

    add = command(predict, "output/mine photos/ --output output/pictures")
    add("source", metavar="RUN", help="a run folder, a merged/ folder or a checkpoint")
    add("images", nargs="+", metavar="SOURCES", help="images, videos or folders")
    add("--output", required=True, metavar="DIR", help="a new folder")
    add("--threshold", type=float, help="lowest score that is drawn (default: the run's best)")
    add("--labels", choices=["coco", "yolo", "labelme"], help="also write a dataset to correct")
    add("--no-pictures", action="store_true", help="write only the results")
    inference_arguments(add)

    add = command(check, "my_data --masks")
    add("folder", metavar="DIR")
    add("--masks", action="store_true", help="check for mask training too")
    add("--json", action="store_true", help="print the result as JSON")
    add("--config-file", metavar="YAML", help="check against this config's sizes and caps")
    add("overrides", nargs="*", metavar="KEY VALUE", help="config overrides")

    add = command(compare, f"{custom} --methods rep_adapter finetune --seeds 1 2 3")
    config_arguments(add)
    add(
        "--methods",
        nargs="+",
        default=["rep_adapter", "finetune"],
        help="NAME or NAME:KEY=VALUE,...",
    )
    add("--seeds", nargs="+", default=["1", "2", "3"])
    add("--images", type=int, default=0, metavar="K", help="train on K images")
    add("--output", metavar="DIR", help="default: OUTPUT_DIR/compare")

    add = command(demo, "--output output/demo")
    add("--output", metavar="DIR", help="default: output/demo, numbered if that is taken")
    add("overrides", nargs="*", metavar="KEY VALUE", help="config overrides")
    return parser


def train(args: argparse.Namespace) -> None:
    """Train a detector. With no --config-file, the recipe is planned from your data."""
    import torch

    from .engine import launch, load_config

    tile = [] if args.tile is None else ["INPUT.TILE", args.tile]
    cfg = load_config(args.config_file, args.overrides + tile, args.data)
    named = "MODEL.WEIGHTS" in args.overrides[::2] and not args.resume
    launch(
        functools.partial(on_each_rank, cfg, args.resume, args.minutes, args.eval_only, named),
        cuda=torch.cuda.is_available() and cfg.MODEL.DEVICE != "cpu",
        devices=args.num_gpus,
        machines=args.num_machines,
        machine_rank=args.machine_rank,
        url=args.dist_url,
    )


def on_each_rank(
    cfg: Any, resume: bool, minutes: float, eval_only: bool, named_weights: bool
) -> None:
    from . import api

    with own_process():
        if eval_only:
            api.score_config(cfg, cfg.MODEL.WEIGHTS if named_weights else "")
        else:
            api.train(cfg, resume=resume, minutes=minutes)


@contextlib.contextmanager
def own_process() -> Iterator[None]:
    """The settings that only a command may make, since they hold for the whole process."""
    import torch

    torch.set_flush_denormal(True)  # Before PyTorch starts its threads, which inherit it.
    logging.captureWarnings(True)
    try:
        yield
    finally:
        logging.captureWarnings(False)
        torch.set_flush_denormal(False)


def export(args: argparse.Namespace) -> None:
    """Merge a checkpoint, verify the result and write it for deployment."""
    from .export import export as write

    print(
        "Wrote",
        write(args.source, args.format, args.output, args.config_file, args.device, args.int8),
    )


def predict(args: argparse.Namespace) -> None:
    """Draw a trained model's detections, and write them as COCO results."""
    from .inference.pictures import predict_files

    options = {"labels": args.labels, "tile": args.tile, "device": args.device}
    predict_files(
        args.source,
        args.images,
        args.output,
        args.threshold,
        pictures=not args.no_pictures,
        **options,
    )


def evaluate(args: argparse.Namespace) -> None:
    """Score a trained model, and write a report of where it is wrong."""
    from .api import Run

    folder, words = args.folder, args.overrides
    if len(words) % 2 and folder:  # With no DIR, the first KEY takes its place.
        folder, words = None, [folder, *words]
    elif len(words) % 2:  # DIR stood after a flag.
        folder, *words = words
    options = dict(zip(words[::2], words[1::2], strict=True))
    Run(args.source, args.device, args.tile).evaluate(folder, args.output, options)


def check(args: argparse.Namespace) -> None:
    """Check a folder of labelled images as training would."""
    from .plan.advice import check_request
    from .plan.request import load_config

    overrides = ["MODEL.MASK_ON", True] * args.masks + args.overrides
    report = check_request(load_config(args.config_file, overrides, args.folder))
    print(json.dumps(report.as_json()) if args.json else report.as_text())


def compare(args: argparse.Namespace) -> None:
    """Train several methods and seeds on your data, and tabulate their AP."""
    from .compare import compare_methods

    # argparse gives overrides that follow --methods or --seeds to that flag.
    overrides = args.overrides
    for words in (args.methods, args.seeds):
        first = next((i for i, word in enumerate(words) if word.isupper()), len(words))
        overrides, words[first:] = overrides + words[first:], []
    if args.images:
        overrides += ["DATASETS.MAX_TRAIN_IMAGES", args.images]
    compare_methods(args.config_file, overrides, args.data, args.methods, args.seeds, args.output)


def demo(args: argparse.Namespace) -> None:
    """Train Mask R-CNN on generated scenes, merge it and run it in stock Detectron2."""
    from .demo import run_demo

    run_demo(args.output, args.overrides)


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    args, rest = parser.parse_known_args(argv)
    # Overrides that stand on both sides of a flag come back in `rest`.
    if rest and (not hasattr(args, "overrides") or any(word.startswith("--") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    args.overrides = getattr(args, "overrides", []) + rest
    if importlib.util.find_spec("detectron2") is None:
        print(NO_DETECTRON2, file=sys.stderr)
        return 2
    # PyTorch's huge pages: otherwise a CPU step spends much of its time in page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    from .logs import console_log

    try:
        with own_process(), console_log(logging.ERROR if args.run is check else logging.INFO):
            args.run(args)
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except Interrupted as stop:
        advice = {train: " Add --resume to go on.", compare: " Run it again to go on."}
        print(stop.args[0] + advice.get(args.run, ""), file=sys.stderr)
        return 128 + stop.args[1]
    except KeyboardInterrupt:
        return 130
    return 0
