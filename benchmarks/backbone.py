"""Time and memory of ResNet-50's forward and backward pass, in pure PyTorch, on CPU or CUDA.

    python benchmarks/backbone.py [--sizes 256x340 800x1088] [--bf16] [--json]

Two images, batch statistics, channels_last. Each variant runs in its own process, so that its
peak memory is its own.
"""

import argparse
import json
import multiprocessing
import os
import resource
import statistics
import time

import torch
from torch import nn
from torchvision.models import resnet50

from repadapter_d2.layers import RepAdapterConv2d
from repadapter_d2.layers.block import ConvNorm
from repadapter_d2.layers.convert import find_pairs

VARIANTS = {
    "finetune": ConvNorm,
    "two_branches": lambda conv, norm: RepAdapterConv2d(conv, norm, fuse=False),
    "tuned": RepAdapterConv2d,
}


def build(variant):
    model = resnet50()
    for conv, norm in find_pairs(model):
        model.set_submodule(conv, VARIANTS[variant](*map(model.get_submodule, (conv, norm))))
        model.set_submodule(norm, nn.Identity())
    return nn.Sequential(*list(model.children())[:-2])


def measure(variant, size, args):
    model = build(variant).to(args.device, memory_format=torch.channels_last)
    x = torch.randn(2, 3, *map(int, size.split("x")), device=args.device)
    saved, seconds = {}, []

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
            loss = model(x).float().square().mean()
        loss.backward()
        loss.item()  # Waits for a GPU.
        seconds.append(time.perf_counter() - start)
    for tensor in model.state_dict().values():
        saved.pop(tensor.untyped_storage().data_ptr(), None)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        "seconds": round(statistics.median(seconds[1:]), 3),
        "saved_MB": round(sum(saved.values()) / 1e6),
        "peak_MB": round((torch.cuda.max_memory_allocated() if x.is_cuda else peak) / 1e6),
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--sizes", nargs="+", default=["256x340", "800x1088"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    results = {size: {} for size in args.sizes}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for size, rows in results.items():
            for variant in VARIANTS:
                row = rows[variant] = pool.apply(measure, (variant, size, args))
                cells = (f"{k} {v} ({v / rows['finetune'][k]:.2f})" for k, v in row.items())
                if not args.json:
                    print(f"{size:9} {variant:13}", *cells, sep="  ", flush=True)
    if args.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
