"""RetinaNet averages its count of positives over steps, outside its state dict."""

from typing import Any

from detectron2.engine import HookBase
from detectron2.utils import comm

from ...ranks import all_gather


class LossNormaliser(HookBase):
    """Takes that average into checkpoints, for each rank."""

    def state_dict(self) -> dict[str, Any]:
        value = getattr(self.trainer.model, "loss_normalizer", None)
        return {} if value is None else {"ranks": all_gather(float(value))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.trainer.model.loss_normalizer = state["ranks"][comm.get_rank() % len(state["ranks"])]
