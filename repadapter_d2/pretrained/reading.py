"""Open a weights file without running code from it."""

import io
import pickle
import tarfile
import warnings
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import safetensors.torch
import torch

from ..utils.errors import UserError

_ZIP_MAGIC = b"PK\x03\x04"
_TORCH_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
# What a pickle needs to rebuild containers, tensors and arrays. Nothing else is ever imported.
_ALLOWED = {
    "builtins": {"bytes", "bytearray", "complex", "frozenset", "set", "slice"},
    "_codecs": {"encode"},
    "collections": {"OrderedDict"},
    "numpy": {"dtype", "ndarray"},
    "numpy._core.multiarray": {"_reconstruct", "scalar"},
    "numpy._core.numeric": {"_frombuffer"},
    "torch": {"Size"},
    "torch._utils": {"_rebuild_parameter", "_rebuild_tensor", "_rebuild_tensor_v2"},
}


class Inert(OrderedDict):
    """Stands in for any foreign class or function: it keeps items and attributes, does nothing."""

    # The object that it replaces may have been a key or a member of a set.
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def __call__(self, *args: Any, **kwargs: Any) -> "Inert":
        return Inert()

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.update(state)

    def extend(self, items: Any) -> None:
        """Pickle fills a subclass of list through this."""

    append = extend


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            # PyTorch's own function would unpickle these bytes without any restriction.
            return lambda data: torch.load(io.BytesIO(data), "cpu", weights_only=True)
        modern = module.replace("numpy.core", "numpy._core").replace("__builtin__", "builtins")
        if name not in _ALLOWED.get(modern, ()):
            return Inert
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # NumPy 2 renamed numpy.core.
            return super().find_class(module, name)


def _unpickle(file: IO[bytes], **options: Any) -> Any:
    return _RestrictedUnpickler(file, **options).load()


_RESTRICTED_PICKLE = SimpleNamespace(
    __name__="restricted_pickle", Unpickler=_RestrictedUnpickler, load=_unpickle
)


def read_file(path: str | Path) -> Any:
    """Return the content of a PyTorch, safetensors or pickle file, whatever its suffix."""
    try:
        with Path(path).open("rb") as file:
            return _read(file)
    except Exception as error:  # A damaged pickle can raise nearly any type.
        cause = str(error).partition("\n")[0] or "it is cut short"
        raise UserError(f"Cannot read {path} as a weights file: {cause}") from error


def _read(file: IO[bytes]) -> Any:
    """Choose the loader by the file's first bytes."""
    head = file.read(tarfile.BLOCKSIZE)
    file.seek(0)
    if not head:
        raise ValueError("it is empty")
    if head.lstrip().startswith(b"<"):
        raise ValueError("it is a web page, so its download probably failed")
    if head.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer; run `git lfs pull`")
    if head[257:262] == b"ustar":
        raise ValueError(
            "it is a tar archive. Unpack it; or, if it is PyTorch's format of 2017, which has no "
            "safe loader, take a newer copy such as pretrained://supervised"
        )
    if head.startswith(_ZIP_MAGIC) or _TORCH_MAGIC in head[:32]:
        return _read_torch(file)
    # Safetensors starts with the length of a JSON header, whose high bytes are zero.
    if head[4:9] == b"\0\0\0\0{":
        return safetensors.torch.load(file.read())
    try:
        return _unpickle(file, encoding="latin1")  # Detectron's arrays were pickled by Python 2.
    except (pickle.UnpicklingError, EOFError) as error:
        raise ValueError("it is damaged, or not a PyTorch, safetensors or pickle file") from error


def _read_torch(file: IO[bytes]) -> Any:
    """Load a file of `torch.save`'s. Objects of foreign classes become `Inert`."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # About what the lines below deal with.
            return torch.load(file, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        # Only foreign objects lead here. TorchScript, which the next call would run, does not:
        # the first call refuses it with a RuntimeError.
        file.seek(0)
        return torch.load(file, "cpu", _RESTRICTED_PICKLE, weights_only=False, encoding="latin1")
    except RuntimeError as error:
        raise ValueError("it is cut short, damaged, TorchScript or another kind of zip") from error
