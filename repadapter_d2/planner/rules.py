"""What the planning rules share: the config that they fill in, and their reasons.

`plan_new_run` applies the rules in order, and docs/planning.md explains each.
"""

from collections.abc import Collection
from typing import Any

from detectron2.config import CfgNode

from ..config.nodes import flatten, set_key
from ..config.values import UNSET_BY_DEFAULT
from ..utils.logs import logger


class Rules:
    """Lets a rule set the keys of `cfg` that the user has not set, and record its reason."""

    def __init__(self, cfg: CfgNode, overridden_keys: Collection[str]) -> None:
        self.cfg, self.overridden_keys = cfg, frozenset(overridden_keys)
        #: By topic, for the plan that is logged.
        self.reasons: dict[str, str] = {}
        self.has_pretrained_heads = False

    def set_defaults(self, settings: dict[str, Any], topic: str = "", reason: str = "") -> None:
        """Set those keys that the user has not, and record `reason` under `topic`, if given."""
        for key, value in settings.items():
            if key not in self.overridden_keys:
                set_key(self.cfg, key, value)
        if topic:
            if overridden := [key for key in settings if key in self.overridden_keys]:
                reason += f" (but your {', '.join(overridden)} applies)"
            self.reasons[topic] = reason

    def copy_keys(self, other: CfgNode, prefixes: tuple[str, ...]) -> None:
        """Use another config's keys as defaults, except its task, classes and preprocessing."""
        excluded = (*UNSET_BY_DEFAULT, "MODEL.MASK_ON")
        self.set_defaults(
            {
                key: value
                for key, value in flatten(other)
                if key.startswith(prefixes) and key not in excluded
                if not key.endswith(("NUM_CLASSES", "NUM_KEYPOINTS"))
            }
        )

    def user_sets(self, *prefixes: str) -> bool:
        """Return whether the user set a key that starts with one of the prefixes."""
        return any(key.startswith(prefixes) for key in self.overridden_keys)

    def log_reasons(self) -> None:
        if self.reasons:
            lines = [f"  {topic + ':':10}{reason}" for topic, reason in self.reasons.items()]
            logger.info("\n".join(["Plan (any KEY VALUE overrides it):", *lines]))
