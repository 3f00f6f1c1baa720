"""Find a trained model's split. That of a run which stored none is drawn again from its data."""

import dataclasses
from pathlib import Path

from detectron2.config import CfgNode

from ..config.nodes import with_overrides
from ..data.catalog import label_requirements
from ..data.checks.holdout import Holdout, without
from ..data.checks.splits import LabelRequirements
from ..data.dataset_folder import (
    PATH_KEYS,
    describe_location,
    limit_training_images,
    names_a_folder,
    read_training_folders,
)
from ..data.splitting import NOT_TRAINED, ImageSplit, Splits, copies_among
from ..utils.errors import UserError
from ..utils.logs import logger
from .folder import RunFolder
from .split import add_paths
from .trained_model import TrainedModel


def split_of(model: TrainedModel, weights_file: Path, cfg: CfgNode) -> ImageSplit:
    """Return the images that a model was trained and validated on. Every rank must call this.

    Args:
        cfg: names the data that is in use now, which may be an older run's own in another place.
    """
    if model.split is None:
        return recover_split(model.cfg.DATASETS, label_requirements(model.cfg), cfg.DATASETS)
    run = RunFolder(weights_file.parent)
    if not run.split.exists():  # The weights may be in the run's merged/.
        run = RunFolder(weights_file.parent.parent)
    return add_paths(model.split, run.split)


def recover_split(saved: CfgNode, requirements: LabelRequirements, current: CfgNode) -> ImageSplit:
    """Return the run's split as far as its data still shows it. Every rank must call this.

    Args:
        saved: the run's DATASETS keys.
        current: the DATASETS keys that are in use now. They may name the run's data after a move.
    """
    if not names_a_folder(saved):
        return NOT_TRAINED
    requirements = dataclasses.replace(requirements, classes=())  # Some may have been added.
    own = _read(saved, requirements)
    # The first release stored no digest, so its data can only be taken as unchanged.
    if own and saved.DIGEST in ("", own[0]):
        return _draw_again(own[1], saved)

    for folder in filter(None, [current.DIR, *current.EXTRA_DIRS]):
        paths = {key: current[key] if folder == current.DIR else "" for key in PATH_KEYS}
        moved = _read(with_overrides(saved, paths | {"DIR": folder}), requirements)
        if moved and moved[0] == saved.DIGEST:
            return _draw_again(moved[1], saved)
    if not own:
        return NOT_TRAINED

    logger.warning(
        f"This older run did not store its split, and the images in {describe_location(saved)} "
        "have changed since. All that are not in a validation or test split count as trained on."
    )
    return _as_split(own[1] | {"val": own[1].get("val", [])})


def _read(keys: CfgNode, requirements: LabelRequirements) -> tuple[str, Splits] | None:
    """Return the digest and the splits of a dataset folder, or None if it cannot be used."""
    try:
        checked, folders = read_training_folders(keys, requirements)
    except UserError as error:
        logger.debug(f"Cannot recover the run's split from {describe_location(keys)}: {error}")
        return None
    return checked.digest, folders[0]


def _draw_again(splits: Splits, keys: CfgNode) -> ImageSplit:
    """Repeat the run's seeded holdout and MAX_TRAIN_IMAGES draws, and return its split."""
    train, val = splits["train"], splits.get("val")
    if val is None:
        holdout = Holdout(keys.HOLDOUT, keys.SPLIT_SEED, keys.CAREFUL_HOLDOUT)
        val = holdout.draw(train, max(1, holdout.size(len(train))))
        train = without(train, val)
    return _as_split({"train": limit_training_images(train, keys), "val": val})


def _as_split(splits: Splits) -> ImageSplit:
    """Return the split, in which a validation image with a copy in training counts as trained."""
    train, val = splits["train"], splits["val"]
    copies = [copy for copy, _ in copies_among(val, train)]
    return NOT_TRAINED.followed_by(train + copies, without(val, copies))
