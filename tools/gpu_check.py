"""Run the CUDA tests and the benchmarks on this machine's GPU, and write one file about it."""

import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
REPORT = ROOT / "output" / "gpu-check.txt"
#: Each command and its limit in seconds. Together they take at most ten minutes.
COMMANDS = [
    ("-m detectron2.utils.collect_env", 20),
    ("-m pytest -q --tb=short -m gpu", 280),
    ("benchmarks/train_step.py --size 800", 100),
    ("benchmarks/train_step.py --size 800 MODEL.RESNETS.NORM FrozenBN", 100),
    ("benchmarks/backbone.py --sizes 800x1088 --bf16", 100),
]


def run(command: str, seconds: int) -> tuple[bool, str]:
    """Return whether a Python command succeeded within `seconds`, and what it printed."""
    try:
        done = subprocess.run(
            [sys.executable, *command.split()],
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=seconds,
        )
    except subprocess.TimeoutExpired as error:
        printed = (error.stdout or b"").decode(errors="replace")
        return False, f"{printed}\nStopped after {seconds} s."
    return done.returncode == 0, done.stdout.decode(errors="replace")


def main() -> int:
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU. On a machine that has one, run `make env-cuda` first.")
    REPORT.parent.mkdir(exist_ok=True)
    failures = 0
    with REPORT.open("w") as report:
        for command, seconds in COMMANDS:
            print(f"python {command}", flush=True)
            passed, output = run(command, seconds)
            failures += not passed
            print(f"== python {command}: {'ok' if passed else 'FAILED'}\n{output}", file=report)
    print(f"{failures} of {len(COMMANDS)} commands failed. Please send us {REPORT}.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
