"""Time, memory and operators of ResNet-50's forward and backward pass, on CPU or CUDA.

    python benchmarks/backbone.py [--sizes 256x340 800x1088] [--bf16] [--compile] [--json]

Two images, batch statistics, channels_last. Each variant runs in its own process, so that its
peak memory is its own. The operators are those that a GPU would be sent, counted with no data.
"""

import argparse
import json
import multiprocessing
import os
import resource
import statistics
import time

import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY
from torch.utils._python_dispatch import TorchDispatchMode

import repadapter_d2.modeling.builders  # noqa: F401
from repadapter_d2.config.defaults import default_config
from repadapter_d2.config.nodes import with_overrides

VARIANTS = {
    "finetune": {"MODEL.TRANSFER.METHOD": "finetune"},
    "two_branches": {"MODEL.TRANSFER.REP_ADAPTER.FUSE": False},
    "tuned": {},
}


def build(variant, norm="BN"):
    settings = {"MODEL.RESNETS.NORM": norm, "MODEL.RESNETS.OUT_FEATURES": ["res5"]}
    settings |= {"MODEL.RESNETS.STRIDE_IN_1X1": False, **VARIANTS[variant]}
    builder = BACKBONE_REGISTRY.get("build_repadapter_resnet_backbone")
    return builder(with_overrides(default_config(), settings), ShapeSpec(channels=3))


class Counter(TorchDispatchMode):
    """Views are left out: they launch nothing."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += not operator.is_view
        return operator(*args, **kwargs or {})


def operators(variant, norm):
    model, x = build(variant, norm).to("meta"), torch.empty(2, 3, 800, 1088, device="meta")
    with Counter() as counter:
        model(x)["res5"].sum().backward()
    return counter.count


def measure(variant, size, args):
    model = build(variant).to(args.device, memory_format=torch.channels_last)
    x = torch.randn(2, 3, *map(int, size.split("x")), device=args.device)
    saved, seconds = {}, []
    run = torch.compile(model, dynamic=True) if args.compile else model

    def remember(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    for _ in range(args.rounds + 1):
        saved.clear()
        model.zero_grad()
        start = time.perf_counter()
        with (
            torch.autograd.graph.saved_tensors_hooks(remember, lambda tensor: tensor),
            torch.autocast(args.device, torch.bfloat16, enabled=args.bf16),
        ):
            loss = run(x)["res5"].float().square().mean()
        loss.backward()
        loss.item()  # Waits for a GPU.
        seconds.append(time.perf_counter() - start)
    for tensor in model.state_dict().values():
        saved.pop(tensor.untyped_storage().data_ptr(), None)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        "seconds": round(statistics.median(seconds[1:]), 3),
        "first_seconds": round(seconds[0], 1),
        "saved_MB": round(sum(saved.values()) / 1e6),
        "peak_MB": round((torch.cuda.max_memory_allocated() if x.is_cuda else peak) / 1e6),
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--sizes", nargs="*", default=["256x340", "800x1088"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--compile", action="store_true", help="with dynamic shapes")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    results = {size: {} for size in args.sizes}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for size, rows in results.items():
            for variant in args.variants:
                row = rows[variant] = pool.apply(measure, (variant, size, args))
                first = rows[args.variants[0]]
                cells = (f"{k} {v} ({v / (first[k] or 1):.2f})" for k, v in row.items())
                if not args.json:
                    print(f"{size:9} {variant:13}", *cells, sep="  ", flush=True)
    counts = {n: {v: operators(v, n) for v in args.variants} for n in ("BN", "FrozenBN")}
    if args.json:
        print(json.dumps(results | {"operators": counts}))
    else:
        for norm, row in counts.items():
            print(f"operators with {norm}:", *(f"{k} {v}" for k, v in row.items()), sep="  ")


if __name__ == "__main__":
    main()
