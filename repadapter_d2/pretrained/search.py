"""Find the ResNets in a file's content, and choose one."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..utils.errors import UserError
from .names import parse_key

# Self-supervised training keeps a second network, which its authors do not transfer from.
_FIRST_CHOICE = {"encoder_q", "teacher"}
_LAST_CHOICE = {"encoder_k", "student", "momentum_encoder", "target_net", "target_network", "loss"}
# The attributes under which a pickled nn.Module keeps what its state dict would hold.
_MODULE_SLOTS = ("_modules", "_parameters", "_buffers")


@dataclass
class Candidate:
    """A ResNet in a file: the tensors under one prefix, renamed to Detectron2's names."""

    prefix: str
    scheme: str
    tensors: dict[str, Tensor] = field(default_factory=dict)

    @property
    def label(self) -> str:
        """Its name for MODEL.WEIGHTS_KEY."""
        return self.prefix.rstrip(".") or "."

    @property
    def stages(self) -> set[str]:
        return {name.partition(".")[0] for name in self.tensors}

    @property
    def detector_prefix(self) -> str | None:
        """The prefix of the Detectron2 detector that this ResNet belongs to, if there is one."""
        match = re.fullmatch(r"(|.*\.)backbone\.(bottom_up\.)?", self.prefix)
        return match[1] if match and self.scheme == "Detectron2" else None

    def prefix_has_any(self, words: set[str]) -> bool:
        return not words.isdisjoint(self.prefix.split("."))

    def equals(self, other: "Candidate") -> bool:
        return self.tensors.keys() == other.tensors.keys() and all(
            torch.equal(tensor, other.tensors[name]) for name, tensor in self.tensors.items()
        )


def find_tensors(content: Any, key: str = "", parents: tuple = ()) -> Iterator[tuple[str, Tensor]]:
    """Yield each floating-point tensor or array in nested containers, with its dotted path."""
    if isinstance(content, np.ndarray) and content.dtype.kind == "f":
        yield key, torch.from_numpy(content.astype(np.float32))
    elif isinstance(content, Tensor) and content.is_floating_point():
        yield key, content.detach().float()
    elif isinstance(content, dict | list | tuple) and id(content) not in parents:
        children = content.items() if isinstance(content, dict) else enumerate(content)
        for name, value in children:
            path = key if name in _MODULE_SLOTS else f"{key}.{name}".lstrip(".")
            yield from find_tensors(value, path, (*parents, id(content)))


def choose_resnet(tensors: dict[str, Tensor], path: Path, wanted: str) -> Candidate:
    """Return the ResNet to start from. `wanted` is MODEL.WEIGHTS_KEY: a prefix, or part of one."""
    found = _candidates(tensors)
    if not found:
        sample = f", such as {', '.join(list(tensors)[:3])}" if tensors else ""
        raise UserError(f"{path} holds no ResNet. It has {len(tensors)} tensors{sample}.")
    choice = found
    if wanted:
        name = wanted.strip(".")
        exact = [each for each in found if each.prefix.rstrip(".") == name]
        choice = exact or [each for each in found if f".{name}." in f".{each.prefix}"]
        if not choice:
            raise UserError(
                f"MODEL.WEIGHTS_KEY '{wanted}' matches no ResNet in {path}. It holds: "
                + ", ".join(each.label for each in found)
            )
    choice = [each for each in choice if not each.prefix_has_any(_LAST_CHOICE)] or choice
    choice = [each for each in choice if each.prefix_has_any(_FIRST_CHOICE)] or choice
    if not all(choice[0].equals(other) for other in choice[1:]):
        raise UserError(
            f"{path} holds several ResNets. Set MODEL.WEIGHTS_KEY to one of: "
            + ", ".join(each.label for each in choice)
        )
    return choice[0]


def _candidates(tensors: dict[str, Tensor]) -> list[Candidate]:
    """Group the tensors that have a ResNet's names by their prefix and naming scheme."""
    groups: dict[tuple[str, str], Candidate] = {}
    for key, tensor in tensors.items():
        if (parsed := parse_key(key)) is None or key.endswith("num_batches_tracked"):
            continue
        prefix, scheme, name = parsed
        if prefix.endswith("roi_heads.") and name.startswith("res5."):  # A C4 detector's.
            prefix = prefix.removesuffix("roi_heads.") + "backbone."
        groups.setdefault((prefix, scheme), Candidate(prefix, scheme)).tensors[name] = tensor
    # A head can have a `conv1` or a residual stage of its own, but not both.
    return [group for group in groups.values() if len(group.stages) > 1]
