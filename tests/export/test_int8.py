"""The edits that make an INT8 graph fast, and the measurement that allows the lossy ones."""

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from repadapter_d2.config.nodes import with_overrides
from repadapter_d2.export import int8
from repadapter_d2.export.graph_edits import add_bias_separately, pad_to_four_channels
from repadapter_d2.export.measure import MeasuredGraph
from repadapter_d2.export.onnx import build_verified_graph, onnx_description
from repadapter_d2.export.traceable import tensor_detector
from repadapter_d2.export.traced_heads import classify
from repadapter_d2.modeling.detector import build_detector
from repadapter_d2.runs.checkpoint import Checkpoint
from repadapter_d2.standalone.onnx_graph import RUNTIMES, OnnxGraph
from repadapter_d2.standalone.pipeline import channels_first

from ..support import as_cascade, assert_among

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cascade(trained):
    """A cascade's detector, its config and its float32 graph."""
    checkpoint = Checkpoint.load(trained / "model_final.pth")
    as_cascade(checkpoint)
    model, cfg = checkpoint.detector()
    return model, cfg, build_verified_graph(model, cfg, resize=True)[0]


@pytest.fixture
def pixels(scenes):
    return channels_first(np.array(Image.open(scenes / "images/val_001.png")), "RGB")


def test_the_edits_before_quantising_change_no_detection(cascade, pixels):
    proto = onnx.load_from_string(cascade[2])
    convolutions = [node for node in proto.graph.node if node.op_type == "Conv"]
    pad_to_four_channels(proto.graph, convolutions[0])
    add_bias_separately(proto.graph, next(x for x in convolutions if "fpn_output" in x.name))
    onnx.checker.check_model(proto)
    edited, plain = (OnnxGraph(graph)(pixels) for graph in (proto.SerializeToString(), cascade[2]))
    assert len(edited) == len(plain) > 0
    assert_among(edited, plain)


@pytest.mark.parametrize("norm", ["", "GN"])
def test_an_fpn_with_equal_biases_or_with_none_is_quantised(cascade, pixels, norm):
    """The exporter stores equal tensors once, and a convolution before GroupNorm has no bias."""
    settings = {"MODEL.FPN.NORM": norm, "MODEL.FPN.OUT_CHANNELS": 32}
    cfg = with_overrides(cascade[1], settings | {"MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.0})
    model = build_detector(cfg).eval()
    model.backbone.bottom_up.load_state_dict(cascade[0].backbone.bottom_up.state_dict())
    graph = int8.quantise(build_verified_graph(model, cfg, True)[0], iter([{"image": pixels}]))
    for runtime in RUNTIMES:
        assert len(OnnxGraph(graph, runtime)(pixels))


@torch.no_grad()
def test_a_cascade_drops_exactly_the_boxes_that_its_first_stage_finds_unlikely(cascade, pixels):
    stock = tensor_detector(*cascade[:2]).model
    images, heads = stock.preprocess_image([{"image": torch.tensor(pixels)}]), stock.roi_heads
    features = stock.backbone(images.tensor)
    proposals, _ = stock.proposal_generator(images, features)
    levels, boxes = [features[x] for x in heads.box_in_features], proposals[0].proposal_boxes.tensor
    foreground = 1 - heads._run_stage(levels, proposals, 0)[0].softmax(1)[:, -1]
    limit, size = foreground.unique()[7:9].mean(), torch.tensor(pixels.shape[1:])
    expected = classify(heads, levels, boxes[foreground > limit], size, torch.tensor(-1.0))
    torch.testing.assert_close(classify(heads, levels, boxes, size, limit), expected)
    # OpenVINO cannot go on with no box.
    assert len(classify(heads, levels, boxes, size, torch.tensor(2.0))[0]) == 1


def test_the_faster_heads_are_those_of_a_sampling_ratio_of_1(cascade, pixels, monkeypatch):
    model, cfg, graph = cascade
    monkeypatch.setattr(int8, "MIN_FOREGROUND", 0)
    once = with_overrides(cfg, {"MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO": 1})
    expected = OnnxGraph(build_verified_graph(model, once, resize=True)[0])(pixels)
    for runtime in RUNTIMES:
        found = OnnxGraph(int8.with_faster_heads(graph, cfg), runtime)(pixels)
        assert len(found) == len(expected) > 0
        assert_among(found, expected)


@pytest.mark.parametrize(("loss", "is_used"), [(-1, True), (0.3, True), (0.5, False)])
def test_they_are_used_only_if_they_keep_the_ap(cascade, monkeypatch, loss, is_used):
    model, cfg, graph = cascade
    monkeypatch.setattr(int8, "quantise", lambda graph, _: graph)
    monkeypatch.setattr(
        MeasuredGraph, "ap", lambda self: 30 - loss * (self.model.export.graph != graph)
    )
    chosen = int8.build_int8_graph(graph, onnx_description(cfg, True), model, cfg)
    assert chosen == ((int8.with_faster_heads(graph, cfg), 30 - loss) if is_used else (graph, 30))
