"""Decide which checked images are trained on and which are scored. No image is both.

docs/runs.md states the rules. Every rank must call these functions.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..utils.errors import UserError
from .checks.copies import ImageId, find_copies, image_ids
from .checks.holdout import Holdout, count_objects, shuffled, without
from .problems import Problems
from .samples import Sample

#: Images by split: "train", "val", "test", and UNSPLIT for a folder that has no validation split.
Splits = dict[str, list[Sample]]
UNSPLIT = "unsplit"
#: An image that two folders put into different splits goes to the one that is later here.
SPLIT_PRECEDENCE = (UNSPLIT, "train", "val", "test")

TRAINED_ON = "Images that the model has trained on, left out of the scores"
COPIES_OF_SCORED = "Copies of validation or test images, left out of training"
PRELABELS = "Images whose pre-labels are unchanged, left out of the scores"


@dataclass(frozen=True)
class ImageSplit:
    """The images that a model has trained on, in any run, and those that it was validated on."""

    train: tuple[ImageId, ...] = ()
    val: tuple[ImageId, ...] = ()

    def followed_by(self, train: Iterable[Sample], val: Iterable[Sample]) -> "ImageSplit":
        """Return the split of this model after more training on `train`, validated on `val`."""
        by_digest = {image.digest: image for image in (*self.train, *image_ids(train))}
        return ImageSplit(tuple(by_digest.values()), tuple(image_ids(val)))

    def recognise(self, samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
        """Return those of the samples that were trained on, and those that were validated on."""
        trained: list[Sample] = []
        validated: list[Sample] = []
        originals = find_copies(image_ids(samples), self.train + self.val)
        for sample, index in zip(samples, originals, strict=True):
            if index is None:
                continue
            if index < len(self.train):
                trained.append(sample)
            else:
                validated.append(sample)
        return trained, validated

    def trained_among(self, samples: Sequence[Sample]) -> list[Sample]:
        """Return those of the samples that were trained on, in any copy."""
        return self.recognise(samples)[0]

    def trained_files_among(self, samples: Sequence[Sample]) -> list[Sample]:
        """Return the samples that match a trained image in pixels and, if it is known, in name.

        A benchmark's own duplicates have other names. They stay, so that its score is comparable.
        """
        files = {(image.digest, image.path.name if image.path else None) for image in self.train}
        return [
            sample
            for sample in samples
            if (sample.digest, None) in files
            or (sample.path and (sample.digest, sample.path.name) in files)
        ]


#: The split of weights that none of our runs has trained.
NOT_TRAINED = ImageSplit()


def copies_among(
    samples: Sequence[Sample], others: Sequence[Sample]
) -> list[tuple[Sample, Sample]]:
    """Return each sample that shows the same image as one of `others`, paired with that one."""
    originals = find_copies(image_ids(samples), image_ids(others))
    pairs = zip(samples, originals, strict=True)
    return [(sample, others[index]) for sample, index in pairs if index is not None]


def merge_folders(folders: Sequence[Splits], problems: Problems) -> Splits:
    """Join the splits of several folders. Where two label one image, the later one wins."""
    merged: list[Sample] = []
    split_of: dict[int, str] = {}
    for folder in folders:
        split_of |= {id(sample): name for name, samples in folder.items() for sample in samples}
        added = [sample for samples in folder.values() for sample in samples]
        replaced = []
        for earlier, later in copies_among(merged, added):
            # An image with no label file has only been taken for background.
            is_users_label = not earlier.is_model_labelled and earlier.label_file.exists()
            if later.is_model_labelled and is_users_label:
                loser, winner = later, earlier
                kind = "Unchanged pre-labels of images that an earlier folder labels, ignored"
            else:
                loser, winner = earlier, later
                kind = "Images labelled in two folders, given the later one's labels"
            problems.warn(kind, f"{earlier.where()} and {later.where()}")
            replaced.append(loser)
            names = split_of[id(earlier)], split_of[id(later)]
            split_of[id(winner)] = max(names, key=SPLIT_PRECEDENCE.index)
        merged = without(merged + added, replaced)

    if len(folders) > 1:  # Each folder numbers its images from the start.
        for sample in merged:
            sample.image_id = f"{sample.label_file}: {sample.image_id}"
    return {name: [s for s in merged if split_of[id(s)] == name] for name in SPLIT_PRECEDENCE}


def split_for_training(
    splits: Splits, earlier: ImageSplit, holdout: Holdout, problems: Problems
) -> Splits:
    """Return "train", "val" and "test" from merged folders. "val" is empty if no image can be.

    Args:
        earlier: the split of the model that training starts from.
    """
    everything = [sample for samples in splits.values() for sample in samples]
    trained, validated = earlier.recognise(everything)
    val = keep_scorable(splits["val"], trained, problems)
    test = keep_scorable(splits["test"], trained, problems)
    train, unsplit = splits["train"], splits[UNSPLIT]

    copies = copies_among(train + unsplit, val)
    if not has_objects(without(train + unsplit, (copy for copy, _ in copies))):
        # The validation split repeats all of the training split, so it does not divide the data.
        train, val = train + without(val, (original for _, original in copies)), []
    if not has_objects(val):
        train, unsplit, val, copies = [], train + unsplit, [], []

    held_out = hold_out(unsplit, val, trained, validated, len(earlier.val), holdout, problems)
    train = without(train + unsplit, held_out)
    copies += copies_among(train, held_out + test)
    remaining = set(map(id, train))
    for copy, original in copies:
        if id(copy) in remaining:
            remaining.remove(id(copy))
            where = f"{copy.where()} is the same image as {original.where()}"
            problems.warn(COPIES_OF_SCORED, where)
    train = [sample for sample in train if id(sample) in remaining]
    return {"train": train, "val": val + held_out, "test": test}


def keep_scorable(samples: list[Sample], trained: list[Sample], problems: Problems) -> list[Sample]:
    """Return the samples less those in `trained` and unchanged pre-labels, and report those."""
    untrained = without(samples, trained)
    for sample in without(samples, untrained):
        problems.warn(TRAINED_ON, sample.where())
    for sample in untrained:
        if sample.is_model_labelled:
            problems.warn(PRELABELS, sample.where())
    return [sample for sample in untrained if not sample.is_model_labelled]


def hold_out(
    unsplit: list[Sample],
    val: list[Sample],
    trained: list[Sample],
    validated: list[Sample],
    earlier_size: int,
    holdout: Holdout,
    problems: Problems,
) -> list[Sample]:
    """Return the images of folders with no validation split that are to be validated on.

    Args:
        val: the validation images of the other folders.
        trained, validated: the images that the starting model trained and was validated on.
        earlier_size: how many it was validated on, of which some may be gone.
    """
    scorable = [sample for sample in unsplit if not sample.is_model_labelled]
    candidates = without(scorable, trained)
    new = without(candidates, validated)
    chosen = without(candidates, new)
    if not has_objects(without(unsplit, chosen)) and not val:  # Nothing else is left to train on.
        new, chosen = candidates, []
    if not has_objects(chosen + val):
        new, chosen = candidates, []

    def draw(samples: list[Sample], count: int) -> list[Sample]:
        return holdout.draw(samples, count, training=without(unsplit, chosen + samples))

    if not val and not chosen:
        chosen = draw(new, max(1, holdout.size(len(new))))
    elif not val:
        wanted = max(1, holdout.size(len(scorable))) if holdout.resize else earlier_size
        if holdout.resize:
            order = sorted(shuffled(chosen, holdout.seed), key=Sample.has_objects, reverse=True)
            chosen = order[:wanted]
        chosen += draw(new, min(wanted - len(chosen), holdout.size(len(new))))

    if val or validated:
        # Without this, a model that knows nothing of a new class could have the best score.
        known = count_objects(val + chosen + trained).keys()
        with_new_class = [x for x in without(new, chosen) if count_objects([x]).keys() - known]
        chosen += draw(with_new_class, holdout.size(len(with_new_class)))

    if not val and not chosen and len(candidates) == len(unsplit):
        raise UserError(
            f"{unsplit[0].label_file}: to hold out a validation split, label two images."
        )
    _report_holdout(unsplit, chosen, validated, bool(val), problems)
    return without(unsplit, without(unsplit, chosen))  # In the order of the label files.


def _report_holdout(
    unsplit: list[Sample],
    chosen: list[Sample],
    validated: list[Sample],
    has_val: bool,
    problems: Problems,
) -> None:
    """Say how many images were held out, or that none could be, and which are pre-labelled."""
    if chosen:
        text = f"held out {len(chosen)} of {len(unsplit)} images"
        if kept := len(chosen) - len(without(chosen, validated)):
            text += f", of which the model was validated on {kept} before"
        problems.warn("No validation split", f"{text} (DATASETS.HOLDOUT, DATASETS.SPLIT_SEED)")
    elif not has_val:
        problems.warn(
            "No validation",
            "every labelled image was trained on before or is an unchanged pre-label, so the run "
            "will have no score. Add labelled images that the model has not trained on",
        )
    for sample in unsplit:
        if sample.is_model_labelled:
            problems.warn("Images whose pre-labels are unchanged, only trained on", sample.where())


def has_objects(samples: Iterable[Sample]) -> bool:
    """Return whether any of the images has a labelled object."""
    return any(map(Sample.has_objects, samples))
