"""Tune a pretrained timm classifier on an image folder, without Detectron2.

    python examples/tune_classifier.py DIR --method rep_adapter

DIR holds train/CLASS/*.jpg and test/CLASS/*.jpg. The defaults are the paper's low-shot recipe:
1,000 images at 224 px, 2,500 steps of 256, SGD with momentum and no weight decay, and a tenth of
the rate after each third.
"""

import argparse
from pathlib import Path

import timm
import torch
from torch.utils.data import DataLoader, RandomSampler, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from repadapter_d2.layers import adapt, merge


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--method", choices=["linear", "finetune", "rep_adapter"], default="rep_adapter"
    )
    parser.add_argument("--model", default="resnet50.a1_in1k")
    for name, default in {
        "images": 1000,
        "size": 224,
        "steps": 2500,
        "batch": 256,
        "seed": 0,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--rate", type=float, default=0.1)
    parser.add_argument("--output", type=Path, help="where to save the merged state dict")
    args = parser.parse_args()
    if args.output and args.output.exists():
        parser.error(f"{args.output} exists")
    torch.manual_seed(args.seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"

    train, test = (ImageFolder(args.folder / split) for split in ("train", "test"))
    if train.classes != test.classes:
        parser.error("train/ and test/ must hold the same class folders")
    model = timm.create_model(args.model, pretrained=True, num_classes=len(train.classes))
    source = model.pretrained_cfg
    steps = [transforms.Resize((args.size, args.size)), transforms.ToTensor()]
    steps.append(transforms.Normalize(source["mean"], source["std"]))
    train.transform = test.transform = transforms.Compose(steps)
    few = Subset(train, torch.randperm(len(train))[: args.images].tolist())

    if args.method == "rep_adapter":
        adapt(model, skip=source["classifier"])
    elif args.method == "linear":
        model.requires_grad_(False).get_classifier().requires_grad_(True)
    model.to(device).train(args.method != "linear")
    optimizer = torch.optim.SGD(model.parameters(), args.rate, momentum=0.9)
    schedule = torch.optim.lr_scheduler.MultiStepLR(
        optimizer, [args.steps // 3, 2 * args.steps // 3]
    )
    sampler = RandomSampler(few, num_samples=args.steps * args.batch)
    for images, labels in DataLoader(few, args.batch, sampler=sampler):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images.to(device)), labels.to(device)).backward()
        optimizer.step()
        schedule.step()

    merge(model.eval())
    with torch.no_grad():
        hits = [model(x.to(device)).argmax(1).cpu() == y for x, y in DataLoader(test, args.batch)]
    print(f"{args.method}: {torch.cat(hits).float().mean():.1%} of {len(test)} test images")
    if args.output:
        torch.save(model.state_dict(), args.output)


if __name__ == "__main__":
    main()
