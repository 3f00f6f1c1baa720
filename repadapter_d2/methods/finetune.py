"""Fine-tuning: the stock ResNet, optionally at a lower learning rate than the heads."""

from detectron2.config import CfgNode

from .base import Method


class FineTune(Method, name="finetune"):
    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg)
        self.require(self.options.LR_FACTOR > 0, "LR_FACTOR", "above 0")
        self.rate_factor = self.options.LR_FACTOR
