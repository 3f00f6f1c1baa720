# Where these were first released.
from .inference.pictures import predict_files  # noqa: F401
from .inference.single import Predictor  # noqa: F401
