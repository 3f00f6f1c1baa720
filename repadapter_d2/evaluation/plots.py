"""The picture that ends a run: loss, AP and, for Rep-Adapter layers, what they learned."""

import io
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn

from ..layers import RepAdapterConv2d
from ..layers.norms import stored_affine
from ..utils.files import write_atomically


def blocks(model: nn.Module) -> dict[str, RepAdapterConv2d]:
    return {name: m for name, m in model.named_modules() if isinstance(m, RepAdapterConv2d)}


@torch.no_grad()
def pretrained_scales(model: nn.Module) -> dict[str, Tensor]:
    """Before training, each block's two γ/σ add up to the pretrained layer's."""
    return {name: (scale(b.norm) + scale(b.tuned.norm)).cpu() for name, b in blocks(model).items()}


def scale(norm: nn.Module) -> Tensor:
    return stored_affine(norm, torch.float32)[0]


@torch.no_grad()
def learned(block: RepAdapterConv2d, pretrained: Tensor) -> tuple[Tensor, Tensor]:
    """Each filter's rate relative to fine-tuning's, and the degrees that its merged form turned."""
    alive = pretrained.abs() > 1e-6
    rate = (scale(block.tuned.norm).cpu() / pretrained).square()
    start = block.weight.cpu().double().flatten(1) * pretrained[:, None]
    cosine = F.cosine_similarity(block.merged()[0].cpu().flatten(1), start, eps=1e-30)
    return rate[alive], cosine.clamp(-1, 1).acos().rad2deg()[alive]


def draw_report(
    path: Path, metrics: list[dict[str, float]], model: nn.Module, scales: dict[str, Tensor]
) -> None:
    layout = [["loss", "AP"], *([["rate", "rate"], ["turn", "turn"]] if scales else [])]
    figure = Figure(figsize=(11, 3.2 * len(layout)), layout="constrained")
    axes = figure.subplot_mosaic(layout)  # type: ignore[arg-type]
    draw_curves(axes["loss"], metrics, {"total_loss": "total"}, "Training loss")
    curves = {"bbox/AP": "box AP", "bbox/AP50": "box AP50"}
    curves |= {"segm/AP": "mask AP", "segm/AP50": "mask AP50", "keypoints/AP": "keypoint AP"}
    draw_curves(axes["AP"], metrics, curves, "Validation")
    axes["AP"].set_ylim(0, 100)
    if scales:
        rates, turns = zip(*(learned(b, scales[n]) for n, b in blocks(model).items()), strict=True)
        names = [name.removeprefix("backbone.").removeprefix("bottom_up.") for name in scales]
        title = (
            "Each filter's learning rate, (γ/σ)² of the tuned branch over the pretrained layer's"
        )
        draw_layers(axes["rate"], rates, [], title)
        axes["rate"].set_yscale("log")
        draw_layers(
            axes["turn"], turns, names, "How far each merged filter turned from w0 (degrees)"
        )
    save_figure(figure, path)


def draw_curves(
    axis: Any, metrics: list[dict[str, float]], labels: dict[str, str], title: str
) -> None:
    for key, label in labels.items():
        if points := [(row["iteration"] + 1, row[key]) for row in metrics if key in row]:
            axis.plot(*zip(*points, strict=True), marker=".", label=label)
            axis.legend()
    axis.set(title=title, xlabel="step", xlim=(0, None), ylim=(0, None))


def draw_layers(axis: Any, values: tuple[Tensor, ...], names: list[str], title: str) -> None:
    """For each layer: the median, the quartiles, and the 5th and 95th percentiles."""
    shares = torch.tensor([0.05, 0.25, 0.5, 0.75, 0.95]).double()
    rows = [
        layer.double().quantile(shares) if len(layer) else shares * torch.nan for layer in values
    ]
    low, lower, median, upper, high = torch.stack(rows).T.numpy()
    places = range(len(values))
    axis.vlines(
        [*places] * 2, [*low, *lower], [*high, *upper], lw=[1] * len(rows) + [5] * len(rows)
    )
    axis.plot(places, median, "_", color="C1")
    axis.set_xticks(places if names else [], names, rotation=90, fontsize=7)
    axis.set_title(title)


def save_figure(figure: Figure, path: Path) -> None:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    write_atomically(path, buffer.getbuffer())
