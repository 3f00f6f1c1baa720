"""A frozen backbone, statistics included: the paper's linear probing."""

from detectron2.modeling import ResNet

from .base import Method


class Frozen(Method, name="frozen"):
    def adapt(self, resnet: ResNet) -> None:
        resnet.freeze(len(resnet.stages) + 1)
