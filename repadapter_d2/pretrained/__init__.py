"""Start from a ResNet or a detector in the form in which it was published."""

from .loading import load_weights
from .origin import Preprocessing
from .preprocessing import set_preprocessing
from .reading import read_file
from .sources import fetch
from .trunk import check_trunk
from .weights import Weights, find_weights

__all__ = [
    "Preprocessing",
    "Weights",
    "check_trunk",
    "fetch",
    "find_weights",
    "load_weights",
    "read_file",
    "set_preprocessing",
]
