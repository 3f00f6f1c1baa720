"""Training masks, each kept within its box, so that memory does not follow the image's size."""

from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.structures import BitMasks
from torch import Tensor
from torchvision.ops import roi_align


class Patch(NamedTuple):
    x: int
    y: int
    #: Not a tensor, for each of which a loader's worker would open a shared file.
    pixels: np.ndarray


class CroppedBitMasks(BitMasks):
    """Detectron2's `BitMasks`, whose `tensor` is made only when it is read."""

    def __init__(self, patches: list[Patch], image_size: Any, device: Any = "cpu") -> None:
        self.patches, self.image_size, self._device = patches, image_size, torch.device(device)

    @classmethod
    def of(cls, masks: BitMasks) -> "CroppedBitMasks":
        patches = []
        for mask, box in zip(masks, masks.get_bounding_boxes().tensor.long(), strict=True):
            # With a blank pixel around it, interpolation sees what it would in the whole mask.
            (x, y), (right, bottom) = (box[:2] - 1).clamp(min=0).tolist(), (box[2:] + 1).tolist()
            patches.append(Patch(x, y, mask[y:bottom, x:right].numpy(force=True).copy()))
        return cls(patches, masks.image_size, masks.device)

    @staticmethod
    def cat(parts: list[BitMasks]) -> "CroppedBitMasks":
        ours = [x if isinstance(x, CroppedBitMasks) else CroppedBitMasks.of(x) for x in parts]
        patches = [patch for part in ours for patch in part.patches]
        return CroppedBitMasks(patches, ours[0].image_size, ours[0].device)

    @property
    def tensor(self) -> Tensor:
        masks = np.zeros((len(self), *self.image_size), bool)
        for mask, (x, y, pixels) in zip(masks, self.patches, strict=True):
            mask[y : y + pixels.shape[0], x : x + pixels.shape[1]] = pixels
        return torch.from_numpy(masks).to(self.device)

    @property
    def device(self) -> torch.device:
        return self._device

    def to(self, *args: Any, **kwargs: Any) -> "CroppedBitMasks":
        device = torch.empty(0, device=self.device).to(*args, **kwargs).device
        return CroppedBitMasks(self.patches, self.image_size, device)

    def __len__(self) -> int:
        return len(self.patches)

    def __getitem__(self, item: Any) -> "CroppedBitMasks":
        rows = torch.arange(len(self), device=self.device)[item].reshape(-1).tolist()
        return CroppedBitMasks([self.patches[row] for row in rows], self.image_size, self.device)

    def crop_and_resize(self, boxes: Tensor, mask_size: int) -> Tensor:
        """Many proposals share an object, and so one call."""
        rows: dict[int, list[int]] = {}
        for row, patch in enumerate(self.patches):
            rows.setdefault(id(patch), []).append(row)
        targets = boxes.new_zeros((len(self), mask_size, mask_size), dtype=torch.bool)
        for own in rows.values():
            x, y, pixels = self.patches[own[0]]
            mask = torch.from_numpy(pixels).to(boxes.device).float()[None, None]
            moved = boxes[own].float() - mask.new_tensor([x, y, x, y])
            targets[own] = roi_align(mask, [moved], mask_size, 1.0, 0, aligned=True)[:, 0] >= 0.5
        return targets
