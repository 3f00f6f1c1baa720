"""The cost model: how long a number of training steps take, from measured timings."""

from dataclasses import dataclass
from typing import NamedTuple

from detectron2.config import CfgNode

from ..config.dependent_keys import largest_size

#: Adapting res4 and res5 costs about this many of the ResNet's frozen forward passes.
ADAPTING_COST = 3.0


class Timings(NamedTuple):
    """Measured seconds: for one training step, to predict one image, and to build the trainer."""

    #: While the ResNet is frozen, this leaves out the time for its features.
    step: float
    image: float
    setup: float
    #: While it is frozen: the seconds to compute one image's features, and their cached size.
    features: float = 0.0
    feature_bytes: float = 0.0

    def scaled(self, ratio: float) -> "Timings":
        """Estimate the timings for images whose sides are `ratio` times as long."""
        # The box heads and the optimizer cost the same at any size, so a step grows more slowly
        # than the pixels: with the side or, if the ResNet is no part of it, with the side's root.
        return self._replace(
            step=self.step * (ratio**0.5 if self.features else ratio),
            image=self.image * ratio**1.5,
            features=self.features * ratio**2,
            feature_bytes=self.feature_bytes * ratio**2,
        )


@dataclass(frozen=True)
class TrainingCost:
    """The time that training takes on one device, whose steps differ while the ResNet is frozen."""

    timings: Timings
    images_per_step: int = 1
    #: The training images, and in how many flips and rotations each is seen.
    images: int = 1
    views: int = 1
    cache_bytes: int = 0
    #: The steps before the ResNet starts to train.
    frozen_steps: float = 0

    @classmethod
    def of(
        cls, cfg: CfgNode, images: int, images_per_step: int, timings: Timings
    ) -> "TrainingCost":
        keys, solver = cfg.INPUT, cfg.SOLVER
        flips = 1 if keys.RANDOM_FLIP == "none" else 2
        if keys.VERTICAL_FLIP:
            flips *= 2
        is_always_frozen = cfg.MODEL.TRANSFER.METHOD == "frozen"
        return cls(
            timings,
            images_per_step=images_per_step,
            images=images,
            views=min(flips * 4, 8) if keys.QUARTER_TURNS else flips,
            cache_bytes=solver.FEATURE_CACHE_MB << 20 if features_are_reused(cfg) else 0,
            frozen_steps=float("inf") if is_always_frozen else solver.FROZEN_ITERS,
        )

    def seconds(self, steps: int) -> float:
        """Return the time that the first `steps` steps take."""
        frozen = min(steps, self.frozen_steps)
        forward_passes = self.cache_misses(frozen * self.images_per_step)
        forward_passes += ADAPTING_COST * (steps - frozen) * self.images_per_step
        return steps * self.timings.step + forward_passes * self.timings.features

    def cache_misses(self, seen: float) -> float:
        """Return for about how many of the first `seen` images the features are not cached."""
        if seen <= self.images:
            return seen
        all_views = self.images * self.views
        room = self.cache_bytes / max(self.timings.feature_bytes, 1)
        # An image's view is new with a probability that falls each epoch, until the cache is full.
        epochs, misses = seen / self.images, 0.0
        while epochs > 0 and misses < 0.999 * min(room, all_views):
            misses += min(epochs, 1) * self.images * (1 - misses / all_views)
            epochs -= 1
        return misses + max(epochs, 0) * self.images * max(1 - room / all_views, 0)


def features_are_reused(cfg: CfgNode) -> bool:
    """Return whether features are cached, and the same pixels recur while the ResNet is frozen."""
    keys = cfg.INPUT
    # The first of two phases leaves the jitter out.
    has_jitter = (keys.SCALE_JITTER or keys.COLOR_JITTER) and not cfg.SOLVER.FROZEN_ITERS
    return bool(cfg.SOLVER.FEATURE_CACHE_MB) and not (has_jitter or keys.CROP.ENABLED)


class TimingKey(NamedTuple):
    """What changes a measurement while a run is planned."""

    size: int
    jitter: float
    batch_size: int


def timing_key(cfg: CfgNode) -> TimingKey:
    keys = cfg.INPUT
    # A run that starts frozen is measured in that phase, which has no jitter.
    jitter = 0.0 if cfg.SOLVER.FROZEN_ITERS else keys.SCALE_JITTER
    size = largest_size(keys.MIN_SIZE_TRAIN)
    return TimingKey(size, jitter, cfg.SOLVER.IMS_PER_BATCH)


class Measurement(NamedTuple):
    """The speed of one draft of a recipe."""

    key: TimingKey
    timings: Timings
    #: When it ended, on the monotonic clock, and the run's time that was then left.
    taken_at: float
    seconds_left: float
