"""Settle on one list of classes for all splits, matching them by name."""

import itertools
from collections import Counter
from collections.abc import Sequence

from ...utils.names import normalize_class_name
from ..problems import Problems
from ..samples import Split


def settle_classes(splits: list[Split], fixed: Sequence[str], problems: Problems) -> list[str]:
    """Give every label its class's one spelling, and return the classes.

    Unless `fixed` names them, they are the classes in use, in alphabetical order: ids and their
    order change from one export to the next.
    """
    spellings = Counter(x.name for split in splits for s in split.samples for x in s.labels)
    chosen = {normalize_class_name(name): name for name in fixed}
    if not fixed:
        for name, _ in spellings.most_common():
            chosen.setdefault(normalize_class_name(name), name)
    renamed = {
        name: name if name in fixed else chosen.get(normalize_class_name(name))
        for name in spellings
    }
    unknown = {}
    for sample in (sample for split in splits for sample in split.samples):
        for label in sample.labels:
            if (spelling := renamed[label.name]) is None:
                unknown[label.name] = sample.where(label)
            elif spelling != label.name:
                where = f"'{label.name}' as '{spelling}' in {sample.where(label)}"
                problems.warn("Labels spelt unlike their class, merged", where)
                label.name = spelling
    for name, where in unknown.items():
        problems.refuse("Classes that the model does not have", f"'{name}' in {where}")
    if fixed:
        return list(fixed)
    listed = dict.fromkeys(name for split in splits for name in split.listed_classes)
    unused = [name for name in listed if normalize_class_name(name) not in chosen]
    warn_of_classes("Categories with no objects, left out", unused, problems)
    return [chosen[key] for key in sorted(chosen)]


def own_ids(split: Split, classes: list[str]) -> list[int | str]:
    """Each class's id in the split's files. One that they lack gets the next free number."""
    ids = {normalize_class_name(name): own for name, own in split.class_ids.items()}
    free = itertools.count(
        max((own + 1 for own in ids.values() if isinstance(own, int)), default=0)
    )
    return [
        ids[normalize_class_name(name)] if normalize_class_name(name) in ids else next(free)
        for name in classes
    ]


def warn_of_classes(kind: str, names: list[str], problems: Problems) -> None:
    """Name them all in the example, which is the only entry that the user sees."""
    for _ in names:
        problems.warn(kind, ", ".join(f"'{name}'" for name in names[:20]))
