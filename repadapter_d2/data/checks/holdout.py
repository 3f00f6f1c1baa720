"""Draw validation images where the data has no validation split."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...utils.errors import UserError
from ..samples import Sample


def shuffled(samples: Iterable[Sample], seed: int) -> list[Sample]:
    """Return a seeded order that depends on the images' names, not on where they are listed."""
    return sorted(
        samples, key=lambda s: random.Random(f"{seed} {Path(s.path or '').stem!a}").random()
    )


def without(samples: Iterable[Sample], removed: Iterable[Sample]) -> list[Sample]:
    """Return the samples that are not among `removed`, by identity."""
    removed_ids = set(map(id, removed))
    return [sample for sample in samples if id(sample) not in removed_ids]


def count_objects(samples: Iterable[Sample]) -> Counter[str]:
    """Count the objects of each class, less crowd regions."""
    return Counter(label.name for sample in samples for label in sample.labels if not label.crowd)


@dataclass(frozen=True)
class Holdout:
    """Draws a seeded fraction of the images to validate on."""

    fraction: float
    seed: int
    #: Keep copies of an image on one side, and each class in training. Format 1's runs did not.
    careful: bool
    #: Hold out `fraction` even if an earlier run validated on more or fewer images.
    resize: bool = False

    def size(self, images: int) -> int:
        """Return how many of so many images to hold out."""
        if not 0 < self.fraction < 1:
            raise UserError(f"DATASETS.HOLDOUT must be between 0 and 1, not {self.fraction}.")
        return round(self.fraction * images)

    def draw(
        self, candidates: Sequence[Sample], count: int, training: Sequence[Sample] = ()
    ) -> list[Sample]:
        """Return about `count` candidates, at least one with objects, or [] if none can be spared.

        Args:
            training: the images that are trained on in any case.
        """
        order = shuffled(candidates, self.seed)
        labelled = [sample for sample in order if sample.has_objects()]
        # Each side gets a labelled image, however few there are.
        reserved = [] if any(map(Sample.has_objects, training)) else labelled[-1:]
        if count < 1 or len(labelled) <= len(reserved):
            return []
        order = [labelled[0], *without(order, [labelled[0], *reserved])]
        chosen = _draw_whole_groups(order + reserved, count, training) if self.careful else []
        return chosen if any(map(Sample.has_objects, chosen)) else order[:count]


def _draw_whole_groups(order: list[Sample], count: int, training: Sequence[Sample]) -> list[Sample]:
    """Take groups of identical images in order, but never a class's last objects."""
    groups = defaultdict(list)
    for sample in order:
        groups[sample.digest].append(sample)
    remaining, chosen = count_objects([*order, *training]), list[Sample]()
    for group in groups.values():
        objects = count_objects(group)
        fits = len(chosen) + len(group) // 2 < count
        if fits and all(remaining[name] > number for name, number in objects.items()):
            chosen += group
            remaining -= objects
    return chosen
