"""`export --fps`: measure faster versions of a model, and write the most accurate one that fits."""

import importlib.util
import itertools
import math
import shlex
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from tabulate import tabulate

from ..config.prediction import with_prediction_sizes
from ..evaluation.evaluate import validation_sets
from ..runs.model_folder import json_text
from ..runs.onnx_export import OnnxExport
from ..standalone.onnx_graph import RUNTIMES
from ..utils.errors import UserError
from ..utils.logs import logger
from .int8 import build_int8_graph
from .measure import MeasuredGraph
from .onnx import build_verified_graph, onnx_description, with_limits, write_onnx_folder
from .traceable import quiet_tracer

SPEED_FORMAT = 1
#: The smallest image size and the numbers of proposals to try, as fractions of the model's own.
MIN_SIZE_FRACTION, PROPOSAL_FRACTIONS = 0.4, (1, 0.7, 0.5, 0.25)
#: A model pads its input to a multiple of this, so a size in between would save nothing.
SIZE_STEP = 32


@dataclass(frozen=True)
class Version:
    """One way to run the model. The fields are keys in speed.json."""

    image_size: int
    proposals: int
    precision: str
    runtime: str

    def __str__(self) -> str:
        return f"{self.image_size} px, {self.proposals} proposals, {self.precision}, {self.runtime}"


@dataclass(frozen=True)
class Candidate:
    version: Version
    ap: float
    milliseconds: float

    def as_json(self) -> dict[str, Any]:
        return asdict(self.version) | {"AP": self.ap, "milliseconds": self.milliseconds}


@dataclass
class Search:
    """Makes and measures the versions of one model."""

    #: By precision.
    graphs: dict[str, bytes]
    cfg: CfgNode
    resize: bool
    #: The time that an image may take.
    limit_milliseconds: float
    timings: dict[Version, float] = field(default_factory=dict)

    def export_of(self, version: Version) -> OnnxExport:
        cfg = with_prediction_sizes(self.cfg, version.image_size)
        description = onnx_description(cfg, self.resize) | {"runtime": version.runtime}
        graph = with_limits(self.graphs[version.precision], description, version.proposals)
        return OnnxExport.of(graph, description)

    def candidates(self, sizes: list[int]) -> Iterator[Candidate]:
        """Yield the unchanged model, and the largest size that fits with each number of proposals.

        Scoring takes far longer than timing, so other versions that are too slow are only timed.
        """
        installed = [name for name in RUNTIMES if importlib.util.find_spec(name)]
        most = self.cfg.MODEL.RPN.POST_NMS_TOPK_TEST
        counts = [math.ceil(fraction * most) for fraction in PROPOSAL_FRACTIONS]
        for precision in self.graphs:
            unchanged = [Version(sizes[0], most, precision, name) for name in installed]
            fastest = min(unchanged, key=self.milliseconds)
            wanted = [each for each in unchanged if each == fastest or self.fits(each)]
            untried = sorted(sizes)
            for count in counts:  # Fewer proposals are worth trying only at a larger size.
                versions = (replace(fastest, image_size=size, proposals=count) for size in untried)
                fitting = list(itertools.takewhile(self.fits, versions))
                wanted += fitting[-1:]
                untried = untried[len(fitting) :]
            yield from map(self.score, dict.fromkeys(wanted))

    def milliseconds(self, version: Version) -> float:
        if version not in self.timings:
            self.timings[version] = MeasuredGraph(self.export_of(version), self.cfg).milliseconds()
            logger.info(f"  {version}: {self.timings[version]:.1f} ms")
        return self.timings[version]

    def score(self, version: Version) -> Candidate:
        ap = MeasuredGraph(self.export_of(version), self.cfg).ap()
        logger.info(f"  {version}: AP {ap:.1f}")
        return Candidate(version, ap, self.milliseconds(version))

    def fits(self, version: Version) -> bool:
        return self.milliseconds(version) <= self.limit_milliseconds


@quiet_tracer()
def write_for_speed(
    model: Any, cfg: CfgNode, folder: Path, fps: float, *, resize: bool, int8: bool, one_size: bool
) -> None:
    """Write the most accurate version that reaches `fps` here. The config's data must be loaded.

    Args:
        int8: try no other precision.
        one_size: try no other image size.
    """
    if not validation_sets(cfg):
        raise UserError("--fps measures on a validation split, and there is none. Give --data.")
    float_graph, _ = build_verified_graph(model, cfg, resize)
    graphs = {} if int8 else {"float32": float_graph}
    graphs["int8"], _ = build_int8_graph(float_graph, onnx_description(cfg, resize), model, cfg)
    search, own_size = Search(graphs, cfg, resize, 1000 / fps), cfg.INPUT.MIN_SIZE_TEST
    logger.info(f"Measuring on {torch.get_num_threads()} threads. Keep this machine idle.")
    candidates = list(search.candidates([own_size] if one_size else sizes_to_try(own_size)))
    candidates.sort(key=lambda each: each.milliseconds)
    logger.info(tabulate([each.as_json() for each in candidates], "keys", floatfmt=".1f"))

    fitting = [each for each in candidates if search.fits(each.version)]
    if not fitting:
        raise UserError(describe_shortfall(search.timings, fps, cfg))
    chosen = max(fitting, key=lambda each: each.ap)
    reached = 1000 / chosen.milliseconds
    logger.info(f"Chose {chosen.version}: AP {chosen.ap:.1f} at {reached:.1f} fps.")
    report = {
        "format": SPEED_FORMAT,
        "fps": fps,
        "threads": torch.get_num_threads(),
        "candidates": [each.as_json() for each in candidates],
        "chosen": chosen.as_json(),
    }
    export = search.export_of(chosen.version)
    write_onnx_folder(folder, export.graph, export.description, {"speed.json": json_text(report)})


def sizes_to_try(own_size: int) -> list[int]:
    """Return the model's own size, and smaller ones. With 0, which means no resizing, only that."""
    smallest = max(round(own_size * MIN_SIZE_FRACTION / SIZE_STEP), 1) * SIZE_STEP
    return [own_size, *reversed(range(smallest, own_size, SIZE_STEP))]


def describe_shortfall(timings: dict[Version, float], fps: float, cfg: CfgNode) -> str:
    """Say that no version is fast enough, and estimate the size at which a model would be."""
    fastest = min(timings, key=timings.__getitem__)
    reached = 1000 / timings[fastest]
    steps = int(fastest.image_size * math.sqrt(reached / fps) / SIZE_STEP)
    data = shlex.quote(cfg.DATASETS.DIR or "DIR")
    prospect = "would be fast enough" if steps else "is the smallest, and would still be too slow"
    return (
        f"No version reaches {fps:g} fps on this machine, so nothing was written. The fastest has "
        f"{reached:.1f}. If time goes with the number of pixels, this model {prospect}:\n"
        f"  repadapter train --data {data} --image-size {max(steps, 1) * SIZE_STEP} --output NEW"
    )
