"""ONNX with 8-bit convolutions, calibrated on the run's data and scored before and after."""

import logging
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog
from detectron2.structures import Boxes, Instances

from ..data.crops import Crops
from ..evaluation.evaluate import evaluate_model
from ..evaluation.scores import primary_metric
from ..predict.model import InferenceModel, with_box_masks
from ..utils.files import write_json
from ..utils.logs import attach_handler, logger, suppress_logs
from ..utils.seeds import reseed
from .onnx import open_session, verified_graph, write_graph
from .traceable import quiet_tracer

IMAGES = 32


class OnnxInferenceModel(InferenceModel):
    def __init__(self, graph: bytes, cfg: CfgNode) -> None:
        super().__init__(open_session(graph), cfg)
        self.seconds: list[float] = []

    def inputs(self, rgb: np.ndarray) -> dict[str, np.ndarray]:
        pixels = rgb[..., ::-1] if self.mapper.image_format == "BGR" else rgb
        return {"image": pixels.transpose(2, 0, 1).astype(np.float32)}

    def predict_whole(self, rgb: np.ndarray) -> Instances:
        inputs, started = self.inputs(rgb), time.perf_counter()
        boxes, scores, classes, *masks = map(torch.from_numpy, self.model.run(None, inputs))
        self.seconds.append(time.perf_counter() - started)
        fields = {"scores": scores, "pred_classes": classes} | dict(
            zip(["mask_probs"], masks, strict=False)
        )
        found = Instances(rgb.shape[:2], pred_boxes=Boxes(boxes), **fields)
        return with_box_masks(found[found.pred_boxes.nonempty()])


@quiet_tracer()
def write_int8(model: Any, cfg: CfgNode, folder: Path) -> None:
    """`cfg` has its data ready."""
    graphs = {"float32": verified_graph(model, cfg)[0]}
    graphs["int8"] = quantised(graphs["float32"], calibration_inputs(graphs["float32"], cfg))
    measured: dict[str, Any] = {"format": 1}
    for name, graph in graphs.items():
        spot = OnnxInferenceModel(graph, cfg)
        with suppress_logs():
            results = evaluate_model(cfg, spot, cfg.DATASETS.TEST)
        if results:
            ap, taken = primary_metric(results[0].scores), 1000 * statistics.median(spot.seconds)
            measured[name] = {"AP": ap, "milliseconds": taken, "megabytes": len(graph) / 1e6}
            logger.info(f"{name:8}AP {ap:.1f}, {taken:.0f} ms a call, {len(graph) / 1e6:.0f} MB")
    if "int8" in measured and (lost := measured["float32"]["AP"] - measured["int8"]["AP"]) > 1.5:
        logger.warning(f"INT8 loses {lost:.1f} AP on this model.")
    write_json(folder / "int8.json", measured)
    write_graph(folder, graphs["int8"], cfg)


def calibration_inputs(graph: bytes, cfg: CfgNode) -> Iterator[dict[str, np.ndarray]]:
    spot = OnnxInferenceModel(graph, cfg)
    records = [record for name in cfg.DATASETS.TRAIN for record in DatasetCatalog.get(name)]
    crops = Crops(cfg.INPUT.TILE, cfg.INPUT.PIXEL_RANGE)
    reseed("int8")
    for index in np.random.permutation(len(records))[:IMAGES]:
        record = records[index]
        yield spot.inputs(
            crops(record["file_name"], record)[0] if crops.side else spot.mapper.read(record)
        )


def quantised(graph: bytes, inputs: Iterator[dict[str, np.ndarray]]) -> bytes:
    """The backbone, and the RPN's hidden layer. Outputs that place boxes stay in float32."""
    import onnx
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(inputs, None)

    loaded = onnx.load_from_string(graph)
    kinds = ("Conv", "Relu", "Add", "MaxPool")
    nodes = [
        n.name
        for n in loaded.graph.node
        if n.op_type in kinds and ("/backbone/" in n.name or "/rpn_head/conv" in n.name)
    ]
    # It logs to the root logger, which Python would set up for good if that had no handler.
    with (
        tempfile.TemporaryDirectory() as scratch,
        attach_handler(logging.NullHandler(), logging.getLogger()),
    ):
        source, target = Path(scratch, "float32.onnx"), Path(scratch, "int8.onnx")
        source.write_bytes(graph)
        quantization.quantize_static(
            source,
            target,
            Reader(),
            per_channel=True,  # A merged kernel's filters differ widely in size.
            reduce_range=True,  # Full-range products overflow on processors without VNNI.
            activation_type=quantization.QuantType.QUInt8,
            nodes_to_quantize=nodes,
        )
        return target.read_bytes()
