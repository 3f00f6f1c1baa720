"""Hold out a validation split where the data has none."""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from ...utils.errors import UserError
from ..samples import Sample


def shuffled(samples: list[Sample], seed: int) -> list[Sample]:
    """A seeded order that depends on the images' names, not on where or how they are listed."""
    return sorted(
        samples, key=lambda s: random.Random(f"{seed} {Path(s.path or '').stem!a}").random()
    )


@dataclass(frozen=True)
class Holdout:
    share: float
    seed: int
    #: Keep copies of an image on one side, and each class in training. Format 1's runs did not.
    careful: bool

    def divide(self, samples: list[Sample]) -> tuple[list[Sample], list[Sample]]:
        if not 0 < self.share < 1:
            raise UserError(f"DATASETS.HOLDOUT must be between 0 and 1, not {self.share}.")
        order = shuffled(samples, self.seed)
        labelled = [sample for sample in order if sample.has_objects()]
        if len(labelled) < 2:
            raise UserError(
                f"{samples[0].label_file}: to hold out a validation split, label two images."
            )
        # Each side gets a labelled image, however few there are.
        rest = [s for s in order if s is not labelled[0] and s is not labelled[-1]]
        order, count = [labelled[0], *rest, labelled[-1]], max(1, round(self.share * len(samples)))
        chosen = _carefully(order, count) if self.careful else []
        held = {
            id(s) for s in (chosen if any(map(Sample.has_objects, chosen)) else order[:-1][:count])
        }
        return [s for s in samples if id(s) not in held], [s for s in samples if id(s) in held]


def _carefully(order: list[Sample], count: int) -> list[Sample]:
    copies = defaultdict(list)
    for sample in order:
        copies[sample.digest].append(sample)
    left, held = _classes(order), list[Sample]()
    for group in copies.values():
        taken = _classes(group)
        if len(held) + len(group) // 2 < count and all(left[name] > n for name, n in taken.items()):
            held += group
            left -= taken
    return held


def _classes(samples: list[Sample]) -> Counter[str]:
    return Counter(label.name for sample in samples for label in sample.labels if not label.crowd)
