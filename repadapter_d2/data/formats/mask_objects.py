"""Turn an image's mask files into objects."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..samples import Label
from .mask_layout import MaskDataset, MaskFile
from .mask_values import (
    BINARY,
    CLASSES,
    COLOUR,
    INSTANCES,
    SAY_WHICH,
    MaskSummary,
    describe_value,
    find_class_names,
    find_void_values,
    has_blurred_edges,
    is_background,
    meaning_of_values,
    palettes_differ,
    read_ids,
)
from .pixel_runs import PixelRuns

#: The class of every object, where nothing names one.
DEFAULT_CLASS = "object"
#: The meaning of the values is found from an even spread of this many masks, over all splits.
MAX_MASKS_EXAMINED = 100
MAX_OBJECTS_PER_MASK = 20_000
DESCRIPTIONS = {
    BINARY: "Binary masks, read with an object for each connected region",
    INSTANCES: "Instance masks, read with an object for each value",
    CLASSES: "Class masks, read with a class for each value and an object for each region of it",
}


@dataclass(frozen=True)
class Failure:
    """A mask file that cannot be read, and why."""

    path: Path
    cause: str


@dataclass(frozen=True)
class MaskReader:
    """Reads a dataset's masks by what their values mean."""

    #: BINARY, INSTANCES or CLASSES, for the files that may hold several objects.
    kind: str
    names: dict[int, str]
    #: Values other than 0 that mark no object.
    void: set[int]
    by_colour: bool
    #: Whether a second folder of class masks gives each instance's class, as in VOC.
    has_class_masks: bool

    @classmethod
    def of(cls, dataset: MaskDataset, masks: list[MaskFile], chosen: str) -> "MaskReader":
        """Build the reader that suits a split's `masks`. Raise ValueError if they are ambiguous.

        Args:
            chosen: DATASETS.MASK_VALUES.
        """
        names = find_class_names(masks[0].path.parent, dataset.root) if masks else {}
        stated = {mask.stated_values for mask in masks if not mask.is_one_object} - {""}
        # All splits are examined, so that each comes to the same answer.
        same_kind = {mask.stated_values for mask in masks}
        paths = [
            mask.path
            for mask in dataset.masks
            if mask.images and not mask.is_one_object and mask.stated_values in same_kind
        ]
        paths = paths[:: len(paths) // MAX_MASKS_EXAMINED + 1]
        by_colour = any(value >= COLOUR for value in names) or palettes_differ(paths)
        summaries = [each for path in paths if (each := _summarise(path, by_colour))]
        if sum(map(has_blurred_edges, summaries)) > len(summaries) / 2:
            raise ValueError(
                "the objects' edges have in-between values, as smooth resizing or JPEG compression "
                "leaves. Use the original masks, or threshold them"
            )
        void = find_void_values(summaries, names)
        has_class_masks = len(stated) == 2
        if has_class_masks:
            kind = INSTANCES
        else:
            classes = sum(not is_background(name) for name in names.values())
            kind = chosen or meaning_of_values(summaries, void, "".join(stated), classes)
        return cls(kind, names, void, by_colour, has_class_masks)

    def describe(self, mask: MaskFile) -> str:
        """Say how a file is read."""
        if self.gives_classes_only(mask):
            return "Class masks, read for the classes of the instance masks"
        if mask.is_one_object:
            return "Instance masks, read with an object for each file"
        return DESCRIPTIONS[self.kind]

    def gives_classes_only(self, mask: MaskFile) -> bool:
        """Return whether the file is a class mask that only names an instance mask's objects."""
        return self.has_class_masks and mask.stated_values == CLASSES

    def read(self, masks: list[MaskFile]) -> tuple[tuple[int, int], list[Label]] | Failure:
        """Return the width and height of one image's masks, and their objects."""
        class_mask, shape, labels = None, None, []
        mask = masks[0]
        try:
            self.check_files(masks)
            for mask in sorted(masks, key=self.gives_classes_only, reverse=True):
                ids = read_ids(mask.path, self.by_colour)
                if shape not in (None, ids.shape):
                    raise ValueError("its size differs from that of the image's other masks")
                shape = ids.shape
                if self.gives_classes_only(mask):
                    class_mask = ids.ravel(order="F")
                else:
                    labels += self.objects_in(mask, PixelRuns.of(ids), class_mask)
        except ValueError as error:
            return Failure(mask.path, str(error))
        return (ids.shape[1], ids.shape[0]), labels

    def check_files(self, masks: list[MaskFile]) -> None:
        """Raise ValueError if an image's masks may be versions of one another, or lack one."""
        if self.has_class_masks and len(set(map(self.gives_classes_only, masks))) < 2:
            raise ValueError("its image needs both an instance mask and a class mask")
        seen: dict[tuple[object, ...], MaskFile] = {}
        for mask in masks:
            other = seen.setdefault((mask.class_name, mask.part, mask.stated_values), mask)
            is_version = not self.has_class_masks and mask.stated_values != masks[0].stated_values
            if other is not mask or is_version:
                raise ValueError(
                    f"its image has several masks, such as {mask.path}. Name the right folder "
                    "with DATASETS.TRAIN_ANNOTATIONS and DATASETS.VAL_ANNOTATIONS"
                )

    def objects_in(
        self, mask: MaskFile, runs: PixelRuns, class_mask: np.ndarray | None
    ) -> list[Label]:
        """Return the objects of one file. `class_mask` is flattened column by column."""
        runs = runs.select((runs.values > 0) & ~np.isin(runs.values, list(self.void)))
        values = np.unique(runs.values)
        if len(values) > 1 and mask.is_one_object:
            raise ValueError("it should hold one object, but has several values other than 0")
        if len(values) > 1 and self.kind == BINARY:
            raise ValueError(f"it has several values other than 0, unlike most masks. {SAY_WHICH}")
        keys = runs.values if mask.is_one_object or self.kind == INSTANCES else runs.regions()
        if (count := len(np.unique(keys))) > MAX_OBJECTS_PER_MASK:
            raise ValueError(f"it has {count:,} objects, and the limit is {MAX_OBJECTS_PER_MASK:,}")
        labels = []
        for number, each in enumerate(runs.grouped_by(keys), 1):
            name = mask.class_name or self.class_of(each, mask, class_mask)
            labels.append(
                Label(f"object {number} of {mask.path.name}", name, each.box(), each.rle())
            )
        return labels

    def class_of(self, runs: PixelRuns, mask: MaskFile, class_mask: np.ndarray | None) -> str:
        """Return an object's class: by its value, by the class mask, or the dataset's only one."""
        classes = [name for name in self.names.values() if not is_background(name)]
        value = int(runs.values[0])
        if class_mask is not None:
            under = class_mask[runs.pixel_indices()]
            under = under[(under > 0) & ~np.isin(under, list(self.void))]
            if not len(under):
                raise ValueError(f"the class mask is empty at instance {describe_value(value)}")
            values, counts = np.unique(under, return_counts=True)
            value = int(values[counts.argmax()])
        elif self.kind != CLASSES or (mask.is_one_object and not classes):
            return classes[0] if len(classes) == 1 else DEFAULT_CLASS
        if classes and value not in self.names:
            raise ValueError(
                f"the value {describe_value(value)} has no name in the file of class names. Add "
                "it there, or if the values number instances, set DATASETS.MASK_VALUES instances"
            )
        return self.names.get(value, describe_value(value))


def _summarise(path: Path, by_colour: bool) -> MaskSummary | None:
    """Return a mask's summary, or None if it cannot be read, which reading it then reports."""
    try:
        return MaskSummary.of(read_ids(path, by_colour))
    except ValueError:
        return None
