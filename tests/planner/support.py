"""Plain facts for the planner: no file, no model and no clock."""

from dataclasses import replace

from detectron2.structures import BoxMode

from repadapter_d2.config.load import read_user_config
from repadapter_d2.planner.budget import minutes_of, time_decides_length
from repadapter_d2.planner.cost import CachedWork, Measurement, Timings, timing_key
from repadapter_d2.planner.facts import DataFacts, Facts, WeightsFacts
from repadapter_d2.planner.machine import Machine
from repadapter_d2.planner.rules import choose_base, choose_recipe

LAPTOP = Machine(
    "cpu", devices=1, local_devices=1, cores=8, spare_memory=2**35, shared_memory=2**33
)
GPU = LAPTOP._replace(device="cuda")


def diagonal(x, y, width, height, thickness=3):
    """A line across a box, as a polygon."""
    return [x, y, x + thickness, y, x + width, y + height, x + width - thickness, y + height]


def labels(size=(640, 480), box=(48, 48), count=3, images=4, classes=("a",), masks=False):
    """Images with `count` objects each, all of the first class. Two of them are also scored."""

    def annotation(index):
        x, y, (width, height) = index % 20, index // 20, box
        triangle = {"segmentation": [[x, y, x + width, y, x, y + height]]} if masks else {}
        return {"bbox": [x, y, *box], "bbox_mode": BoxMode.XYWH_ABS, "category_id": 0} | triangle

    records = [
        {"width": size[0], "height": size[1], "annotations": list(map(annotation, range(count)))}
        for _ in range(images)
    ]
    return DataFacts(records, records[:2], classes, has_masks=masks)


def usual_speed(cfg):
    """About that of two fast cores."""
    pixels = (max(cfg.INPUT.MIN_SIZE_TRAIN) / 384) ** 2
    if cfg.MODEL.TRANSFER.METHOD == "frozen" or cfg.SOLVER.FROZEN_ITERS or cfg.SOLVER.AUTO_PHASES:
        features = CachedWork(0.06 * pixels, 2e6 * pixels)
        adapting = 0 if cfg.MODEL.TRANSFER.METHOD == "frozen" else 0.2 + 0.6 * pixels
        return Timings(0.1 + 0.1 * pixels, 0.1 * pixels, 1, features, adapting_step=adapting)
    return Timings(0.1 + 0.1 * pixels * cfg.SOLVER.IMS_PER_BATCH, 0.1 * pixels, 1)


def facts_of(
    data=None, options=None, minutes=None, speed=usual_speed, machine=LAPTOP, config=None, **others
):
    """Gather the facts in the order of `plan_new_run`, with a stated speed."""
    options = {"DATASETS.DIR": "data"} | (options or {})
    user = read_user_config(config, options, minutes=minutes)
    facts = Facts(user, machine, data or labels(), **others)
    if "weights" not in others and (source := choose_base(facts).cfg.MODEL.WEIGHTS):
        weights = WeightsFacts(18 if "resnet-18" in source else 50, "detectron2://" in source)
        facts = replace(facts, weights=weights)
    if time_decides_length(user):
        facts = replace(facts, is_timed=True)
        for _ in range(2):
            draft = choose_recipe(facts).cfg
            measurement = Measurement(timing_key(draft), speed(draft), 0, 60 * minutes_of(user))
            facts = replace(facts, measurements=(*facts.measurements, measurement))
    return facts


def recipe_for(*arguments, **keywords):
    return choose_recipe(facts_of(*arguments, **keywords))


def config_for(*arguments, **keywords):
    return recipe_for(*arguments, **keywords).cfg
