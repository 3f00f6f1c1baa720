"""Changes to a traced ONNX graph, each made in place."""

from typing import Any

import numpy as np


def set_constant(graph: Any, name: str, value: np.ndarray) -> None:
    """Change what was a buffer of the traced module."""
    find_constant(graph, name).raw_data = value.tobytes()


def find_constant(graph: Any, name: str) -> Any:
    (constant,) = (each for each in graph.initializer if each.name == name)
    return constant


def limit_nms(graph: Any, boxes: int) -> None:
    """Have each NMS stop once it has kept so many boxes. As traced, it goes through them all."""
    producers = {output: node for node in graph.node for output in node.output}
    for node in graph.node:
        if node.op_type == "NonMaxSuppression":
            (limit,) = producers[node.input[2]].attribute
            limit.t.raw_data = np.int64(boxes).tobytes()
        for attribute in node.attribute:  # Such as the branches of an If
            limit_nms(attribute.g, boxes)


def add_bias_separately(graph: Any, convolution: Any) -> None:
    """Move a convolution's bias, if it has one, into an Add that follows it."""
    from onnx import helper, numpy_helper

    if len(convolution.input) < 3:
        return
    bias, (output,) = convolution.input.pop(), convolution.output
    shape, column, without_bias = (f"{output}_{x}" for x in ("shape", "bias", "without_bias"))
    graph.initializer.append(numpy_helper.from_array(np.array([-1, 1, 1]), shape))
    convolution.output[0] = without_bias
    after = list(graph.node).index(convolution) + 1
    graph.node.insert(after, helper.make_node("Reshape", [bias, shape], [column]))
    graph.node.insert(after + 1, helper.make_node("Add", [without_bias, column], [output]))


def pad_to_four_channels(graph: Any, convolution: Any) -> None:
    """Give a convolution of three channels a fourth, whose weights are 0."""
    from onnx import helper, numpy_helper

    kernel = find_constant(graph, convolution.input[1])
    padded = np.pad(numpy_helper.to_array(kernel), [(0, 0), (0, 1), (0, 0), (0, 0)])
    kernel.CopyFrom(numpy_helper.from_array(padded, kernel.name))
    graph.initializer.append(numpy_helper.from_array(np.array([0, 1, 2, 0]), "channels"))
    inputs = [convolution.input[0], "channels"]
    convolution.input[0] = "four_channels"
    gather = helper.make_node("Gather", inputs, ["four_channels"], "four_channels", axis=1)
    graph.node.insert(list(graph.node).index(convolution), gather)


def sample_each_bin_once(graph: Any, resolution: int) -> None:
    """Set the sampling ratio of each RoiAlign with this output size to 1."""
    for node in (node for node in graph.node if node.op_type == "RoiAlign"):
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if attributes["output_height"].i == resolution:
            attributes["sampling_ratio"].i = 1
