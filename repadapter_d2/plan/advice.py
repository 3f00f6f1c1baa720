"""Where the data will not survive the config: objects too small, or too many."""

from detectron2.config import CfgNode

from ..config import thawed
from ..data import Report
from ..data.fingerprint import Fingerprint, most_objects
from ..data.own import check_own
from ..data.samples import Record
from .ranges import check_ranges
from .recipe import Recipe
from .request import given_keys

TOO_SMALL = 10


def warnings_for(cfg: CfgNode, records: list[Record], scored: list[Record]) -> list[str]:
    keys, lines = cfg.INPUT, []
    data, most = seen_by(cfg, records), most_objects(records + scored, keys.TILE)
    side = min(keys.MIN_SIZE_TEST, keys.MAX_SIZE_TEST / data.elongation) or data.short_side
    if (small := data.size(0.25) * side) < TOO_SMALL and side < data.short_side:
        lines.append(
            f"At {side:.0f} px a quarter of the objects are under {small:.0f} px, too small to "
            "find. Train with no config, or with --tile, or raise INPUT.MIN_SIZE_TRAIN and _TEST."
        )
    caps = {"TEST.DETECTIONS_PER_IMAGE": cfg.TEST.DETECTIONS_PER_IMAGE}
    if cfg.MODEL.META_ARCHITECTURE != "RetinaNet":
        caps["MODEL.RPN.POST_NMS_TOPK_TEST"] = cfg.MODEL.RPN.POST_NMS_TOPK_TEST
    over = [(key, cap) for key, cap in caps.items() if 0 < cap < most]
    return lines + [
        f"An image has {most} objects, but {k} is {cap}, which caps AP." for k, cap in over
    ]


def seen_by(cfg: CfgNode, records: list[Record]) -> Fingerprint:
    data = Fingerprint.of(records)
    return data.on_tiles(records, cfg.INPUT.TILE) if cfg.INPUT.TILE else data


def check_request(request: CfgNode) -> Report:
    """`repadapter check`: the data's report, and how it would fare under this config or none."""
    cfg = thawed(request)
    check_ranges(cfg)
    checked = check_own(cfg)
    report, ids = Report.of(checked), {name: i for i, name in enumerate(checked.classes)}
    train, val = ([s.as_record(ids) for s in checked.splits[name]] for name in ("train", "val"))
    if not vars(cfg)["named"]:
        recipe = Recipe(cfg, given_keys(request))
        cfg.MODEL.DEVICE = "cpu"
        recipe.choose_tile(Fingerprint.of(train))
        if "Tiles" in recipe.reasons:
            report.warnings.append(
                "The objects are too small for whole images. With no config, training takes "
                f"tiles of {recipe.reasons['Tiles']}."
            )
        data = seen_by(cfg, train)
        recipe.choose_size(data, recipe.sizes(data)[1])
        recipe.choose_caps(most := most_objects(train + val, cfg.INPUT.TILE))
        if most > 100 and "TEST.DETECTIONS_PER_IMAGE" not in recipe.given:
            report.warnings.append(
                f"An image has {most} objects, too many for the 100 detections of most configs "
                "(TEST.DETECTIONS_PER_IMAGE). With no config, training allows for them."
            )
    report.warnings += warnings_for(cfg, train, val)
    return report
