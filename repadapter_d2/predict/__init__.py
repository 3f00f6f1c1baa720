"""One image in, `Instances` out. This package does not import the trainer."""

from .predictor import Predictor

__all__ = ["Predictor"]
