"""Settle on one list of classes for all splits, matching them by name."""

import itertools
from collections import Counter
from collections.abc import Sequence

from ..findings import Findings
from ..formats.lookup import fold
from ..samples import Split


def settle_classes(splits: list[Split], fixed: Sequence[str], findings: Findings) -> list[str]:
    """Give every label its class's one spelling, and return the classes.

    Unless `fixed` names them, they are the classes in use, in alphabetical order: ids and their
    order change from one export to the next.
    """
    spellings = Counter(x.name for split in splits for s in split.samples for x in s.labels)
    chosen = {_key(name): name for name in fixed}
    if not fixed:
        for name, _ in spellings.most_common():
            chosen.setdefault(_key(name), name)
    renamed = {name: name if name in fixed else chosen.get(_key(name)) for name in spellings}
    unknown = {}
    for sample in (sample for split in splits for sample in split.samples):
        for label in sample.labels:
            if (spelling := renamed[label.name]) is None:
                unknown[label.name] = sample.where(label)
            elif spelling != label.name:
                where = f"'{label.name}' as '{spelling}' in {sample.where(label)}"
                findings.warn("Labels spelt unlike their class, merged", where)
                label.name = spelling
    for name, where in unknown.items():
        findings.refuse("Classes that the model does not have", f"'{name}' in {where}")
    if fixed:
        return list(fixed)
    listed = dict.fromkeys(name for split in splits for name in split.listed_classes)
    unused = [name for name in listed if _key(name) not in chosen]
    warn_of_classes("Categories with no objects, left out", unused, findings)
    return [chosen[key] for key in sorted(chosen)]


def own_ids(split: Split, classes: list[str]) -> list[int | str]:
    """Each class's id in the split's files. One that they lack gets the next free number."""
    ids = {_key(name): own for name, own in split.class_ids.items()}
    free = itertools.count(
        max((own + 1 for own in ids.values() if isinstance(own, int)), default=0)
    )
    return [ids[_key(name)] if _key(name) in ids else next(free) for name in classes]


def warn_of_classes(kind: str, names: list[str], findings: Findings) -> None:
    """Name them all in the example, which is the only entry that the user sees."""
    for _ in names:
        findings.warn(kind, ", ".join(f"'{name}'" for name in names[:20]))


def _key(name: str) -> str:
    # Single letters keep their case: in a set of characters, "a" and "A" are different classes.
    return name if len(name) == 1 else " ".join(fold(name).split())
