"""From a config and overrides, as users type them, to a config that knows who set what."""

import ast
import contextlib
import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode

from ..config import assign, default_config, flatten, thawed
from ..errors import UserError
from ..logs import logger
from ..pretrained.origin import CONFIG_KEYS
from .yaml_files import read_with_bases

#: Left as None unless the user sets them, so that the weights and the machine can decide.
UNDECIDED = (*CONFIG_KEYS.values(), "MODEL.DEVICE")

#: The keys that `--data` voids in a config written for another folder.
OF_ONE_DATASET = tuple(
    f"DATASETS.{key}"
    for key in (
        "TRAIN_ANNOTATIONS",
        "TRAIN_IMAGES",
        "VAL_ANNOTATIONS",
        "VAL_IMAGES",
        "CLASSES",
        "KEYPOINTS",
    )
)

#: The recipe where the user names no config.
UNAIDED = "custom/faster_rcnn_R_18_FPN.yaml"

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, beside it in a checkout.
PACKAGED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def load_config(
    file: str | Path | CfgNode | None, overrides: Sequence[Any] = (), data: str | Path | None = None
) -> CfgNode:
    """Read a YAML file, a packaged one by its name, or a config; then apply KEY VALUE pairs."""
    if len(overrides) % 2:
        words = " ".join(map(str, overrides))
        raise UserError(f"Overrides come last, as KEY VALUE pairs, but these do not pair: {words}")
    defaults = dict(flatten(default_config()))
    if not isinstance(file, CfgNode):
        recipe, own = split_file(find_config(file or UNAIDED), defaults)
        cfg = apply(from_recipe(recipe, defaults, file is not None), file, own, defaults)
    elif "recipe" in vars(file):
        cfg = thawed(file)
    else:  # Detectron2's own, maybe with another project's keys. Its defaults are no choices.
        own = {k: v for k, v in flatten(file.clone()) if k not in UNDECIDED or v != defaults[k]}
        defaults = own | defaults
        cfg = apply(from_recipe({}, defaults, True), "The config", own, defaults)
    changes: dict[str, Any] = {} if data is None else {"DATASETS.DIR": data}
    folders = {Path(each).expanduser().resolve() for each in (data, cfg.DATASETS.DIR) if each}
    if len(folders) > 1:
        changes |= {key: defaults[key] for key in OF_ONE_DATASET}
    changes |= dict(zip(overrides[::2], overrides[1::2], strict=True))
    return apply(cfg, "The command line", changes, defaults)


def from_recipe(recipe: dict[str, Any], defaults: dict[str, Any], named: bool) -> CfgNode:
    cfg = default_config()
    for key, value in (
        {"TEST.PRECISE_BN.ENABLED": True} | dict.fromkeys(UNDECIDED) | recipe
    ).items():
        assign(cfg, key, typed("The recipe", key, value, defaults))
    # Not keys, so that they stay out of config.yaml.
    vars(cfg).update(recipe=dict(flatten(cfg.clone())), given={}, named=named)
    return cfg


def apply(cfg: CfgNode, source: Any, settings: dict[str, Any], defaults: dict[str, Any]) -> CfgNode:
    beneath = dict(flatten(cfg))
    for key, value in settings.items():
        assign(cfg, key, typed(source, key, value, defaults))
        vars(cfg)["given"][key] = beneath.get(key)
    return cfg


def given_keys(request: CfgNode) -> dict[str, Any]:
    """The keys that the user set, in a file, an override or code, and the value that each hid."""
    recipe, given = vars(request)["recipe"], vars(request)["given"]
    return {k: recipe.get(k) for k, value in flatten(request) if value != recipe.get(k)} | given


def split_file(path: Path, defaults: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """What packaged files set, and what the user's did."""
    recipe: dict[str, Any] = {}
    own: dict[str, Any] = {}
    try:
        for file, content in read_with_bases(str(path)):
            is_packaged = Path(file).resolve().is_relative_to(PACKAGED.resolve())
            (recipe if is_packaged else own).update(flatten(content))
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise UserError(f"Cannot read the config {path}: {error}") from error
    if path.name == "config.yaml" and (path.parent / "last_checkpoint").exists():
        # A run's saved settings, less what belongs to the machine that wrote them.
        if unknown := [key for key in own if key not in defaults]:
            logger.warning(f"Ignoring keys that this Detectron2 lacks: {', '.join(unknown)}")
        own = {k: v for k, v in own.items() if k in defaults and k != "MODEL.DEVICE"}
        own["OUTPUT_DIR"] = path.parent
    return recipe, own


def find_config(file: str | Path) -> Path:
    if str(file).endswith(".py"):
        raise UserError(
            f"{file} is a LazyConfig, which brings its own trainer. Add adapt_resnet and MergeHook "
            "to it, as docs/detectron2.md shows."
        )
    for path in (Path(file), PACKAGED / str(file).removeprefix("configs/")):
        if path.is_file():
            return path
    names = sorted(str(path.relative_to(PACKAGED)) for path in PACKAGED.glob("*/*_R_*.yaml"))
    raise UserError("\n  ".join([f"No config file at {file}. The packaged ones are:", *names]))


def typed(source: Any, key: str, value: Any, defaults: dict[str, Any]) -> Any:
    """`value` in the type of the key's default. Unlike yacs, takes 2 for 2.0 or a name."""
    if key not in defaults:
        close = difflib.get_close_matches(str(key).upper(), defaults, n=1, cutoff=0.7)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise UserError(f"{source} sets {key}, which is not a config key.{hint}")
    if value is None and key in UNDECIDED:
        return None
    kind = type(defaults[key])
    if kind is str and isinstance(value, str | int | float | Path):
        return "" if value in ("''", '""') else str(value)
    if isinstance(value, str):
        with contextlib.suppress(ValueError, SyntaxError):
            value = ast.literal_eval(value.capitalize() if kind is bool else value)
    if defaults[key] is None:
        return value
    if kind in (list, tuple) and type(value) in (int, float):
        value = [value]
    alike: dict[type, type] = {float: int, list: tuple, tuple: list}
    if type(value) in (kind, alike.get(kind)):
        return kind(value)
    raise UserError(f"{source} sets {key} to {value!r}; it takes a value like {defaults[key]!r}.")
