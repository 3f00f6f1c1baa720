"""Labels and images, read into Detectron2's dataset dicts and checked."""

from .catalog import prepare_data
from .checks.report import Report
from .own import check_folder

__all__ = ["Report", "check_folder", "prepare_data"]
