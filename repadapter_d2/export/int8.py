"""Export to ONNX with 8-bit convolutions, calibrated on the run's data and scored."""

import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog

from ..data.loader.crops import random_tile
from ..evaluation.evaluate import validation_sets
from ..predict.model import InferenceModel
from ..runs.model_folder import json_text
from ..runs.onnx_export import OnnxExport
from ..standalone.resizing import resize_for_model
from ..utils.logs import attach_handler, logger
from ..utils.seeds import reseed
from .graph_edits import (
    add_bias_separately,
    pad_to_four_channels,
    sample_each_bin_once,
    set_constant,
)
from .measure import MeasuredGraph
from .onnx import build_verified_graph, onnx_description, write_onnx_folder
from .traceable import quiet_tracer

CALIBRATION_IMAGES = 32
#: A larger loss of AP gets a warning.
MAX_AP_LOSS = 1.5
#: The convolutions and linear layers with these in their names. The rest take little time.
QUANTISED_LAYERS = ("/backbone/", "/rpn_head/conv", "/fc1/")
#: The faster box heads are used unless they lose more AP than this.
MAX_AP_LOSS_OF_HEADS = 0.4
#: With them, a cascade drops a box whose first stage gives all classes together less than this.
MIN_FOREGROUND = 0.2


@quiet_tracer()
def write_int8(model: Any, cfg: CfgNode, folder: Path, resize: bool = True) -> None:
    """Export, quantise, score before and after, and write. The config's data must be loaded."""
    float_graph, _ = build_verified_graph(model, cfg, resize)
    description = onnx_description(cfg, resize)
    int8_graph, int8_ap = build_int8_graph(float_graph, description, model, cfg)
    report: dict[str, Any] = {"format": 1}
    if validation_sets(cfg):
        for name, graph in (("float32", float_graph), ("int8", int8_graph)):
            measured = MeasuredGraph(OnnxExport.of(graph, description), cfg)
            milliseconds, megabytes = measured.milliseconds(), len(graph) / 1e6
            ap = int8_ap if name == "int8" else measured.ap()
            report[name] = {"AP": ap, "milliseconds": milliseconds, "megabytes": megabytes}
            logger.info(f"{name:8}AP {ap:.1f}, {milliseconds:.0f} ms an image, {megabytes:.0f} MB")
        loss = report["float32"]["AP"] - report["int8"]["AP"]
        if loss > MAX_AP_LOSS:
            logger.warning(
                f"INT8 loses {loss:.1f} AP on this model. Export without --int8 to keep it."
            )
    write_onnx_folder(folder, int8_graph, description, {"int8.json": json_text(report)})


def build_int8_graph(
    graph: bytes, description: dict[str, Any], model: Any, cfg: CfgNode
) -> tuple[bytes, float | None]:
    """Quantise a graph, and give it the faster box heads if they keep its validation AP.

    Returns:
        The graph, and its AP if there is a validation split.
    """
    plain = quantise(graph, calibration_inputs(model, cfg))
    if not validation_sets(cfg):
        return plain, None
    faster = with_faster_heads(plain, cfg)
    plain_ap, faster_ap = (
        MeasuredGraph(OnnxExport.of(each, description), cfg).ap() for each in (plain, faster)
    )
    is_used = faster_ap >= plain_ap - MAX_AP_LOSS_OF_HEADS
    logger.info(
        f"In INT8, AP is {plain_ap:.1f}, and {faster_ap:.1f} with faster box heads, "
        f"{'which are used' if is_used else 'so they are not used'}."
    )
    return (faster, faster_ap) if is_used else (plain, plain_ap)


def with_faster_heads(graph: bytes, cfg: CfgNode) -> bytes:
    """Return a graph that samples each bin of a box once, and does not refine the background."""
    import onnx

    proto = onnx.load_from_string(graph)
    sample_each_bin_once(proto.graph, cfg.MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION)
    if any(each.name == "detector.min_foreground" for each in proto.graph.initializer):
        set_constant(proto.graph, "detector.min_foreground", np.array(MIN_FOREGROUND, np.float32))
    return proto.SerializeToString()


def calibration_inputs(model: Any, cfg: CfgNode) -> Iterator[dict[str, np.ndarray]]:
    """Yield the graph's input for random training images, or for a crop of each on tiles."""
    records = [record for name in cfg.DATASETS.TRAIN for record in DatasetCatalog.get(name)]
    inference = InferenceModel(model, cfg)
    reseed("int8")
    for index in np.random.permutation(len(records))[:CALIBRATION_IMAGES]:
        record = records[index]
        rgb = inference.mapper.read(record)
        if cfg.INPUT.TILE:
            rgb, _ = random_tile(rgb, record, cfg.INPUT.TILE)
        resized = resize_for_model(rgb, *inference.sizes)
        yield {"image": inference.model_input(resized).float().numpy()}


def quantise(graph: bytes, inputs: Iterator[dict[str, np.ndarray]]) -> bytes:
    """Return the graph with its QUANTISED_LAYERS in 8 bits, calibrated on the inputs."""
    import onnx
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(inputs, None)

    proto = onnx.load_from_string(graph)
    nodes = [
        node
        for node in proto.graph.node
        if node.op_type in ("Conv", "Gemm", "Relu", "Add", "MaxPool", "Resize")
        and any(part in node.name for part in QUANTISED_LAYERS)
    ]
    for convolution in (node for node in nodes if node.op_type == "Conv"):
        if "/stem/" in convolution.name:  # onnxruntime's fast kernel takes channels in fours.
            pad_to_four_channels(proto.graph, convolution)
        elif "/fpn_output" in convolution.name:  # In INT8, OpenVINO gets their bias wrong.
            add_bias_separately(proto.graph, convolution)
    # onnxruntime logs to the root logger, which Python would set up for good if it had no handler.
    with (
        tempfile.TemporaryDirectory() as scratch,
        attach_handler(logging.NullHandler(), logging.getLogger()),
    ):
        source, target = Path(scratch, "float32.onnx"), Path(scratch, "int8.onnx")
        onnx.save(proto, source)
        quantization.quantize_static(
            source,
            target,
            Reader(),
            per_channel=True,  # A merged kernel's filters differ widely in size.
            reduce_range=True,  # Full-range products overflow on processors without VNNI.
            activation_type=quantization.QuantType.QUInt8,
            nodes_to_quantize=[node.name for node in nodes],
        )
        return target.read_bytes()
