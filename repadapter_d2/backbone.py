from .modeling.builders import *  # noqa: F403  (where the builders were first released)
