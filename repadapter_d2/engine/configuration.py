"""From a config file and overrides, as users type them, to a config."""

import ast
import contextlib
import difflib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode

from ..config import assign, default_config, flatten
from ..errors import UserError

logger = logging.getLogger(__name__)

#: Left as None unless the user sets them, so that the weights can decide.
FROM_WEIGHTS = (
    "INPUT.FORMAT",
    "MODEL.PIXEL_MEAN",
    "MODEL.PIXEL_STD",
    "MODEL.RESNETS.STRIDE_IN_1X1",
)

#: The keys that `--data` voids in a config written for another folder.
OF_ONE_DATASET = tuple(
    f"DATASETS.{key}"
    for key in ("TRAIN_ANNOTATIONS", "TRAIN_IMAGES", "VAL_ANNOTATIONS", "VAL_IMAGES", "CLASSES")
)

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, beside it in a checkout.
PACKAGED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def load_config(
    file: str | Path, overrides: Sequence[Any] = (), data: str | Path | None = None
) -> CfgNode:
    """Read a YAML file, or a packaged one by its name, then apply KEY VALUE pairs."""
    path = find_config(file)
    try:
        # Detectron2's `merge_from_file` would fall back to a loader that runs code.
        content = CfgNode.load_yaml_with_base(str(path), allow_unsafe=False)
    except (OSError, yaml.YAMLError, UnicodeError, RecursionError) as error:
        raise UserError(f"Cannot read the config {path}: {error}") from error
    except (TypeError, AttributeError, AssertionError):
        content = None
    if not isinstance(content, dict):
        raise UserError(f"{path} and its _BASE_ must each hold a YAML mapping of config keys.")
    if len(overrides) % 2:
        words = " ".join(map(str, overrides))
        raise UserError(f"Overrides come last, as KEY VALUE pairs, but these do not pair: {words}")

    cfg = default_config()
    defaults = dict(flatten(cfg))
    cfg.TEST.PRECISE_BN.ENABLED = True
    for key in (*FROM_WEIGHTS, "MODEL.DEVICE"):
        assign(cfg, key, None)
    settings = dict(flatten(content))
    if path.name == "config.yaml" and (path.parent / "last_checkpoint").exists():
        settings = portable(settings, defaults) | {"OUTPUT_DIR": path.parent}
    old_data = str(settings.get("DATASETS.DIR", ""))
    if data is not None:
        if old_data and Path(old_data).resolve() != Path(data).resolve():
            settings = {k: v for k, v in settings.items() if k not in OF_ONE_DATASET}
        settings["DATASETS.DIR"] = data
    pairs = zip(overrides[::2], overrides[1::2], strict=True)
    for source, items in ((path, settings.items()), ("The command line", pairs)):
        for key, value in items:
            assign(cfg, key, typed(source, key, value, defaults))
    return cfg


def portable(settings: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """A run's saved settings, less what belongs to the machine that wrote them."""
    if unknown := [key for key in settings if key not in defaults]:
        logger.warning(f"Ignoring keys that this Detectron2 lacks: {', '.join(unknown)}")
    return {k: v for k, v in settings.items() if k in defaults and k != "MODEL.DEVICE"}


def stored_config(content: dict[str, Any]) -> CfgNode:
    """A checkpoint's config. Keys that only another Detectron2 version has are dropped."""
    cfg = default_config()
    defaults = dict(flatten(cfg))
    for key, value in flatten(content):
        if key in defaults:
            assign(cfg, key, typed("The checkpoint", key, value, defaults))
    return cfg


def find_config(file: str | Path) -> Path:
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
