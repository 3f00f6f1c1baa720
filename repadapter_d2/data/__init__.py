"""Labels and images, read into Detectron2's dataset dicts and checked."""

from .dataset_folder import check_folder

__all__ = ["check_folder"]
