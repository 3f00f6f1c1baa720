"""Draw report.png: the loss and AP curves and, for Rep-Adapter, how each layer has changed."""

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


def adapter_blocks(model: nn.Module) -> dict[str, RepAdapterConv2d]:
    return {name: m for name, m in model.named_modules() if isinstance(m, RepAdapterConv2d)}


@torch.no_grad()
def pretrained_scales(model: nn.Module) -> dict[str, Tensor]:
    """Return each block's pretrained γ/σ: before training, the sum of its two branches'."""
    return {
        name: (scale(b.norm) + scale(b.tuned.norm)).cpu()
        for name, b in adapter_blocks(model).items()
    }


def scale(norm: nn.Module) -> Tensor:
    """Return a BN layer's γ/σ."""
    return stored_affine(norm, torch.float32)[0]


@torch.no_grad()
def filter_changes(block: RepAdapterConv2d, pretrained: Tensor) -> tuple[Tensor, Tensor]:
    """Return each filter's learning rate relative to fine-tuning, and its rotation in degrees."""
    is_active = pretrained.abs() > 1e-6
    learning_rate = (scale(block.tuned.norm).cpu() / pretrained).square()
    start = block.weight.cpu().double().flatten(1) * pretrained[:, None]
    cosine = F.cosine_similarity(block.merged()[0].cpu().flatten(1), start, eps=1e-30)
    return learning_rate[is_active], cosine.clamp(-1, 1).acos().rad2deg()[is_active]


def draw_report(
    path: Path, metrics: list[dict[str, float]], model: nn.Module, scales: dict[str, Tensor]
) -> None:
    """Write report.png. `scales` is from `pretrained_scales`, and empty for other methods."""
    layout = [["loss", "AP"]]
    if scales:
        layout += [["lr", "lr"], ["angle", "angle"]]
    figure = Figure(figsize=(11, 3.2 * len(layout)), layout="constrained")
    axes = figure.subplot_mosaic(layout)  # type: ignore[arg-type]
    draw_curves(axes["loss"], metrics, {"total_loss": "total"}, "Training loss")
    curves = {"bbox/AP": "box AP", "bbox/AP50": "box AP50"}
    curves |= {"segm/AP": "mask AP", "segm/AP50": "mask AP50", "keypoints/AP": "keypoint AP"}
    draw_curves(axes["AP"], metrics, curves, "Validation")
    axes["AP"].set_ylim(0, 100)
    if scales:
        learning_rates, angles = zip(
            *(filter_changes(b, scales[n]) for n, b in adapter_blocks(model).items()), strict=True
        )
        names = [name.removeprefix("backbone.").removeprefix("bottom_up.") for name in scales]
        title = (
            "Each filter's learning rate, (γ/σ)² of the tuned branch over the pretrained layer's"
        )
        draw_layers(axes["lr"], learning_rates, [], title)
        axes["lr"].set_yscale("log")
        draw_layers(
            axes["angle"], angles, names, "Angle between each merged filter and w0 (degrees)"
        )
    save_figure(figure, path)


def draw_curves(
    axis: Any, metrics: list[dict[str, float]], labels: dict[str, str], title: str
) -> None:
    """Plot the metrics that `labels` names against the step."""
    for key, label in labels.items():
        if points := [(row["iteration"] + 1, row[key]) for row in metrics if key in row]:
            axis.plot(*zip(*points, strict=True), marker=".", label=label)
            axis.legend()
    axis.set(title=title, xlabel="step", xlim=(0, None), ylim=(0, None))


def draw_layers(axis: Any, values: tuple[Tensor, ...], names: list[str], title: str) -> None:
    """Plot, for each layer, the median, the quartiles and the 5th and 95th percentiles."""
    quantiles = torch.tensor([0.05, 0.25, 0.5, 0.75, 0.95]).double()
    rows = [
        layer.double().quantile(quantiles) if len(layer) else quantiles * torch.nan
        for layer in values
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
