"""The report on a model: its page, its scores, its predictions and the suspected label errors."""

from .files import write_report
from .page import write_training_page
from .training import TrainingProgress

__all__ = ["TrainingProgress", "write_report", "write_training_page"]
