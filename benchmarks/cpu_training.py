"""Time training and scoring on a CPU: this checkout beside another, and beside itself on one core.

    python benchmarks/cpu_training.py DATA --checkout OTHER [--size 384] [--masks]
    python benchmarks/cpu_training.py --checkout OTHER --score RUN

Each runs `repadapter_d2.train` in a process of its own, with light cascade heads on the same 48
images. The processes take turns of four steps, since a machine's speed drifts. Times are medians.

    features  for one image: the first epoch's step less a cached step, over its 4 images
    cached    a frozen step whose features are in the cache
    adapting  a step of the second phase, with jitter
    scoring   `Run.evaluate` of a run that both can open, with loading it and its data
"""

import os

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # As the command line does.

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

BATCH_SIZE, EPOCH = 4, 12
#: What each step is timed as. The others warm up, or mix cached images with new ones.
STEPS = ["", *["first epoch"] * (EPOCH - 2), *[""] * 4, *["cached"] * 4 * EPOCH]
FROZEN_STEPS = len(STEPS)
STEPS += ["", *["adapting"] * 24]
#: Idle OpenMP threads keep their cores for up to this long.
PAUSE_SECONDS = 0.25
#: The first step after a pause finds the processor's caches cold, as no step of a real run does.
STEPS_IN_A_TURN = 4


def work(args):
    """Train and score. Before each timed part, wait for a line; after it, print its seconds."""
    from detectron2.engine import HookBase

    import repadapter_d2

    replies, sys.stdout = sys.stdout, sys.stderr

    def wait_for_turn():
        print("ready", file=replies, flush=True)
        if not sys.stdin.readline():
            sys.exit()
        return time.perf_counter()

    def reply(value):
        print(value, file=replies, flush=True)

    class Turns(HookBase):
        def before_step(self):
            self.started = wait_for_turn()

        def after_step(self):
            reply(time.perf_counter() - self.started)

    options = {
        "MODEL.DEVICE": "cpu",
        "MODEL.MASK_ON": args.masks,
        "MODEL.ROI_HEADS.NAME": "CascadeROIHeads",
        "INPUT.MIN_SIZE_TRAIN": args.size,
        "INPUT.MIN_SIZE_TEST": args.size,
        "INPUT.RANDOM_FLIP": "none",
        "INPUT.SCALE_JITTER": 0.2,
        "INPUT.COLOR_JITTER": 0.2,
        "DATASETS.MAX_TRAIN_IMAGES": BATCH_SIZE * EPOCH,
        "SOLVER.FROZEN_ITERS": FROZEN_STEPS,
        "SOLVER.MAX_ITER": len(STEPS),
        "SOLVER.AMP.ENABLED": not args.float32,
        "SOLVER.CHECKPOINT_PERIOD": 0,
        "TEST.EVAL_PERIOD": 0,
        "DATASETS.TEST": (),
        "SEED": 1,
    }
    if args.score:
        for _ in range(args.rounds):
            started = wait_for_turn()
            repadapter_d2.Run(args.score, "cpu").evaluate()
            reply(time.perf_counter() - started)
    else:
        config = "custom/faster_rcnn_R_50_FPN_cpu.yaml"
        repadapter_d2.train(config, args.data, args.work, options, hooks=[Turns()])
    wait_for_turn()
    reply(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def start(checkout, output, **variables):
    command = [sys.executable, __file__, *sys.argv[1:], "--work", output]
    environment = os.environ | variables | {"PYTHONPATH": str(checkout)}
    pipe = subprocess.PIPE
    return subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, text=True, bufsize=1)


def wait_until_ready(process):
    if process.stdout.readline() != "ready\n":
        sys.exit("A process has failed.")


def take_turns(processes, parts, turn_length):
    """Return the median of each process's replies for each part."""
    values = {name: defaultdict(list) for name in processes}
    for turn, start in enumerate(range(0, len(parts), turn_length)):
        for name, process in list(processes.items())[:: 1 if turn % 2 else -1]:
            time.sleep(PAUSE_SECONDS)
            for part in parts[start : start + turn_length]:
                print(file=process.stdin)
                values[name][part].append(float(process.stdout.readline()))
                wait_until_ready(process)  # So that its checkpoint does not run in another's turn.
    return {
        name: {part: statistics.median(each) for part, each in own.items() if part}
        for name, own in values.items()
    }


def compare(args, scratch):
    here = Path(__file__).parents[1]
    processes = {"other": start(args.checkout, scratch / "a"), "this": start(here, scratch / "b")}
    if not args.score:
        processes["one core"] = start(here, scratch / "c", OMP_NUM_THREADS="1")
    for process in processes.values():
        wait_until_ready(process)
    parts = ["scoring"] * args.rounds if args.score else STEPS
    results = take_turns(processes, parts, 1 if args.score else STEPS_IN_A_TURN)
    for name, process in processes.items():
        results[name]["peak MB"] = float(process.communicate("\n")[0])
    for own in results.values():
        if "first epoch" in own:
            own["features"] = (own.pop("first epoch") - own["cached"]) / BATCH_SIZE
    for part, this in results["this"].items():
        cells = [f"{name} {own[part]:.3f}" for name, own in results.items()]
        cells.append(f"this / other {this / results['other'][part]:.2f}")
        if "one core" in results:
            cells.append(f"one core / this {results['one core'][part] / this:.2f}")
        print(f"{part:9}", *cells, sep="   ")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", nargs="?")
    parser.add_argument("--checkout", help="another version of this project")
    parser.add_argument("--size", type=int, default=384, help="short side in pixels")
    parser.add_argument("--masks", action="store_true")
    parser.add_argument("--float32", action="store_true", help="even if the CPU has bfloat16")
    parser.add_argument("--score", metavar="RUN", help="time the scoring of this run instead")
    parser.add_argument("--rounds", type=int, default=2, help="of scoring")
    parser.add_argument("--work", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.work:
        return work(args)
    if not (args.checkout and (args.data or args.score)):
        parser.error("give --checkout, and DATA or --score")
    with tempfile.TemporaryDirectory() as scratch:
        compare(args, Path(scratch))


if __name__ == "__main__":
    main()
