"""A folded ResNet in 8-bit integers, which onnxruntime runs on a CPU.

onnxruntime's own quantiser takes several times as long as this, and gives all channels of an
activation one scale.
"""

from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import torch
from detectron2.modeling import ResNet
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from .feature_inputs import Features

#: Weights have 7 bits, since full-range products overflow on processors without VNNI.
WEIGHT_LEVELS = 63
#: A bias must leave room in the 32-bit sums.
BIAS_LEVELS = 2**24


class Activation(NamedTuple):
    """A tensor of the graph. Level q of channel c stands for `(q - zero) * step * units[c]`."""

    name: str
    #: Its true values on each calibration image.
    samples: list[Tensor]
    units: Tensor
    step: float
    zero: int


class Int8ResNet:
    """Computes what a folded ResNet does, to within the rounding, on any number of threads alike.

    Args:
        images: normalised, each (1, 3, H, W). The activations' ranges are measured on them.
        threads: how many work on one image.
    """

    def __init__(self, folded: ResNet, images: list[Tensor], threads: int) -> None:
        graph = _Graph()
        outputs = graph.add_resnet(folded, images)
        self.scales = {name: (x.step * x.units)[:, None, None] for name, x in outputs.items()}
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Threads that wait actively would take the cores from PyTorch's.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        model = graph.serialised(outputs)
        # The disabled optimizer would round before the stem's pooling, which is far slower in INT8.
        self.session = onnxruntime.InferenceSession(
            model,
            options,
            ["CPUExecutionProvider"],
            disabled_optimizers=["QDQPropagationTransformer"],
        )

        errors = torch.zeros(len(images), len(outputs))
        for row, image in enumerate(images):
            for column, (name, features) in enumerate(self(image).items()):
                exact = outputs[name].samples[row][0]
                errors[row, column] = (features.levels * self.scales[name]).dist(
                    exact
                ) / exact.norm()
        #: The relative error of the worst output, as the median over the images.
        self.error = float(errors.nanmedian(0).values.max())

    def __call__(self, image: Tensor) -> dict[str, Features]:
        outputs = self.session.run(list(self.scales), {"image": image.contiguous().numpy()})
        # Copies, since each array would hold on to a block of the session's memory.
        return {
            name: Features(torch.tensor(levels[0]).permute(2, 0, 1), scale)
            for (name, scale), levels in zip(self.scales.items(), outputs, strict=True)
        }


class _Graph:
    """Builds the ONNX graph layer by layer, and runs the float layers beside it to measure them."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def constant(self, value: Any, dtype: type = np.float32) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value).astype(dtype), name))
        return name

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = attributes.pop("output", f"{operator}_{len(self.nodes)}")
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def levels_of(self, x: Activation) -> tuple[str, str]:
        """Return the two inputs by which an operator reads or writes the levels of `x`."""
        return self.constant(x.step), self.constant(x.zero, np.uint8)

    def add_resnet(self, resnet: ResNet, images: list[Tensor]) -> dict[str, Activation]:
        x = self.add_stem(resnet.stem, images)
        outputs = {"stem": x}
        for name, stage in zip(resnet.stage_names, resnet.stages, strict=True):
            # All sums of a stage share their units. The last sum is usually the largest.
            has_projection = stage[0].shortcut is not None
            units = _channel_units([*map(stage, x.samples)]) if has_projection else x.units
            for block in stage:
                x = self.add_block(block, x, units)
            outputs[name] = x
        return {name: outputs[name] for name in resnet.output_shape()}

    def add_stem(self, stem: Any, images: list[Tensor]) -> Activation:
        """Add the stem in float32. Rounded, it alone would err as much as all other layers."""
        conv, samples = stem.conv1, [stem(image) for image in images]
        y = _measured(samples, _channel_units(samples))
        kernel, bias = conv.weight / y.units[:, None, None, None], conv.bias / y.units
        x = self.node(
            "Conv", "image", self.constant(kernel), self.constant(bias), **_geometry(conv)
        )
        x = self.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        return y._replace(name=self.node("QuantizeLinear", x, *self.levels_of(y)))

    def add_block(self, block: Any, x: Activation, units: Tensor) -> Activation:
        """Add a residual block. Each ReLU is the clipping to levels that start at 0."""
        names = [name for name in ("conv1", "conv2", "conv3") if hasattr(block, name)]
        *hidden, last = (getattr(block, name) for name in names)
        y = x
        for conv in hidden:
            samples = [conv(each).relu_() for each in y.samples]
            y = self.add_convolution(conv, y, _measured(samples, _channel_units(samples)))
        y = self.add_convolution(last, y, _measured([*map(last, y.samples)], units))
        if (shortcut := block.shortcut) is not None:
            x = self.add_convolution(shortcut, x, _measured([*map(shortcut, x.samples)], units))
        sums = [(a + b).relu_() for a, b in zip(x.samples, y.samples, strict=True)]
        total = _measured(sums, units)
        inputs = x.name, *self.levels_of(x), y.name, *self.levels_of(y), *self.levels_of(total)
        return total._replace(name=self.node("QLinearAdd", *inputs, domain="com.microsoft"))

    def add_convolution(self, conv: Any, x: Activation, y: Activation) -> Activation:
        """Add the convolution from `x` to `y`, and return `y` with its name."""

        def for_each_filter(of_inputs: Tensor) -> Tensor:
            by_group = of_inputs.view(conv.groups, -1, 1, 1)
            return by_group.repeat_interleave(conv.out_channels // conv.groups, dim=0)

        kernel = conv.weight * for_each_filter(x.units) / y.units[:, None, None, None]
        bias = conv.bias / y.units
        step = kernel.abs().amax((1, 2, 3)) / WEIGHT_LEVELS
        step = step.maximum(bias.abs() / x.step / BIAS_LEVELS).clamp(min=1e-12)
        exact = kernel / step[:, None, None, None]
        levels = _rounded_with_same_sums(exact)
        # The bias makes up for what the rounding does to the mean input.
        mean = torch.stack([each.mean((0, 2, 3)) for each in x.samples]).mean(0) / x.units
        bias = bias / step + ((exact - levels) * for_each_filter(mean)).sum((1, 2, 3))
        weights = self.constant(levels, np.int8), self.constant(step), self.constant(0, np.int8)
        inputs = x.name, *self.levels_of(x), *weights, *self.levels_of(y)
        bias_levels = self.constant((bias / x.step).round(), np.int32)
        return y._replace(name=self.node("QLinearConv", *inputs, bias_levels, **_geometry(conv)))

    def serialised(self, outputs: dict[str, Activation]) -> bytes:
        """Return the model. Its outputs are (1, H, W, C), as onnxruntime computes them."""
        for name, x in outputs.items():
            self.node("Transpose", x.name, output=name, perm=[0, 2, 3, 1])
        graph = helper.make_graph(
            self.nodes,
            "resnet",
            [helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, None, None, None])],
            [helper.make_tensor_value_info(name, TensorProto.UINT8, None) for name in outputs],
            self.constants,
        )
        opsets = [helper.make_opsetid("", 16), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def _geometry(conv: Any) -> dict[str, Any]:
    dilation = (1, 1) if conv.kernel_size == (1, 1) else conv.dilation  # See `folded_resnet`.
    spacing = {"strides": conv.stride, "pads": 2 * conv.padding, "dilations": dilation}
    return spacing | {"group": conv.groups}


def _channel_units(samples: list[Tensor]) -> Tensor:
    """Return a unit for each channel of a ReLU's output: the square root of its largest value.

    The largest value itself would suit the activations best, and 1 the next layer's weights.
    """
    largest = torch.stack([x.amax((0, 2, 3)) for x in samples]).amax(0)
    # A channel that is silent on these images may not be on others.
    return largest.clamp(min=float(largest.mean()) / 2 or 1).sqrt()


def _measured(samples: list[Tensor], units: Tensor) -> Activation:
    """Return an activation whose 256 levels span 0 and all of these values."""
    low = min(0.0, *(float((x.amin((0, 2, 3)) / units).min()) for x in samples))
    high = max(1e-6, *(float((x.amax((0, 2, 3)) / units).max()) for x in samples))
    # The fewer pixels are measured, the further other images will go beyond them.
    margin = 1 + 4 / sum(x[0, 0].numel() for x in samples) ** 0.5
    step = margin * (high - low) / 255
    return Activation("", samples, units, step, round(-margin * low / step))


def _rounded_with_same_sums(kernel: Tensor) -> Tensor:
    """Round a kernel. Where the errors of one window add up, round its worst value the other way.

    Neighbouring pixels are alike, so it is a window's sum that matters most.
    """
    exact = kernel.flatten(2)
    levels = exact.round()
    if exact.shape[2] > 1:
        errors = exact - levels
        direction = errors.sum(2, keepdim=True).round().sign()
        worst = (errors * direction).max(2, keepdim=True).indices  # `argmax` is far slower here.
        levels.scatter_add_(2, worst, direction)
    return levels.clamp_(-WEIGHT_LEVELS, WEIGHT_LEVELS).reshape(kernel.shape)
