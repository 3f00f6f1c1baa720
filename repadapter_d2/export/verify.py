"""Check that an exported detector finds the same objects as the stock PyTorch model."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runs.verify_merge import probe_image
from ..utils.errors import UserError

BOX_TOLERANCE, SCORE_TOLERANCE, MASK_TOLERANCE = 0.01, 1e-4, 1e-3
TRIES = 5


def check_detections(
    stock: Any, exported: Callable[[Tensor], tuple[Tensor, Sequence[Tensor]]]
) -> float:
    """Match every detection at the traced size and three others. Returns the largest box error.

    `exported` returns the image as its detector saw it, and the outputs in that image's pixels.
    Rounding can tip a near tie in NMS. Noise moves a tie and leaves a fault, so a size is retried.
    """
    image = probe_image()
    worst, generator = 0.0, torch.Generator().manual_seed(0)
    for scale in [(1, 1), (0.7, 0.9), (1.3, 1.1), (0.26, 0.37)]:
        resized = F.interpolate(image[None].float(), None, scale, "bilinear")[0]
        for _ in range(TRIES):
            x = (resized + 4 * torch.randn(resized.shape, generator=generator)).clamp(0, 255)
            seen, found = exported(x.to(stock.device))
            want = stock.inference([{"image": seen}], do_postprocess=False)[0]
            errors = box_errors(want, *found)
            if len(want) == len(found[0]) > 0 and errors.isfinite().all():
                worst = max(worst, float(errors.max()))
                break
        else:
            raise UserError(
                f"On a {x.shape[2]}x{x.shape[1]} image PyTorch finds {len(want)} objects and the "
                f"export {len(found[0])}, and {int(errors.isinf().sum())} detections differ. It "
                "was not written, since that does not show them to be the same."
            )
    return worst


def box_errors(want: Any, boxes: Tensor, scores: Tensor, classes: Tensor, *masks: Tensor) -> Tensor:
    """For each wanted detection, the distance to its twin; infinite if it has none."""
    distance = (want.pred_boxes.tensor[:, None] - boxes).abs().amax(2)
    same = (distance <= BOX_TOLERANCE) & (want.pred_classes[:, None] == classes)
    same &= (want.scores[:, None] - scores).abs() <= SCORE_TOLERANCE
    if want.has("pred_masks"):
        same &= (want.pred_masks - masks[0]).abs().amax((2, 3)) <= MASK_TOLERANCE
    return F.pad(distance.where(same, torch.inf), (0, 1), value=torch.inf).amin(1)
