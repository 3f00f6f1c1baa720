"""Make an adapted ResNet's `state_dict` right for stock Detectron2, whichever trainer saves it.

Each stock key holds the merged tensor. The tensor that training has under that name is kept beside
it, with UNMERGED_SUFFIX, and loading puts it back. So a resume is exact.
"""

from functools import partial
from typing import Any

from detectron2.modeling import ResNet
from torch import Tensor

from ..methods.base import CannotMerge, Method

#: A suffix and not a prefix, because Detectron2 matches the keys of pretrained weights by suffix.
UNMERGED_SUFFIX = "_unmerged"


def register_merging_hooks(resnet: ResNet, method: Method) -> None:
    """Make the ResNet merge in `state_dict`, and undo that in `load_state_dict`."""
    resnet.merges_state_dict = True
    resnet.register_state_dict_post_hook(partial(_merge_stock_keys, method))
    resnet.register_load_state_dict_pre_hook(_restore_unmerged_keys)


def keep_state_dict_unmerged(model: Any) -> None:
    """Turn the merging off, for a model that only `Checkpoint.save` writes, which merges itself."""
    for module in model.modules():
        if isinstance(module, ResNet):
            module.merges_state_dict = False


def _merge_stock_keys(
    method: Method, resnet: ResNet, state: dict[str, Tensor], prefix: str, metadata: Any
) -> None:
    if not resnet.merges_state_dict:
        return
    try:
        merged = method.merge(resnet)
    except CannotMerge:
        return
    own_keys = [key.removeprefix(prefix) for key in state if key.startswith(prefix)]
    if all(key in merged or key.endswith("num_batches_tracked") for key in own_keys):
        return  # It has no adapters, so it is a stock ResNet already.
    for name, tensor in merged.items():
        key = prefix + name
        state[key + UNMERGED_SUFFIX] = state[key]
        state[key] = tensor.to(state[key].dtype)


def _restore_unmerged_keys(
    resnet: ResNet, state: dict[str, Tensor], prefix: str, *load_arguments: Any
) -> None:
    for key in list(state):
        if key.startswith(prefix) and key.endswith(UNMERGED_SUFFIX):
            state[key.removesuffix(UNMERGED_SUFFIX)] = state.pop(key)
