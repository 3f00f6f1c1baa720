"""From a MODEL.WEIGHTS value to a file on this machine."""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import detectron2.checkpoint.catalog  # noqa: F401  (importing it registers catalog://)
from detectron2.utils.file_io import PathManager
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from ..utils.errors import UserError

_FAIR = "https://dl.fbaipublicfiles.com"
# The four ResNet-50s of the paper's Table 7.
OFFICIAL_DOWNLOADS = {
    "supervised": "https://download.pytorch.org/models/resnet50-0676ba61.pth",
    "pirl": f"{_FAIR}/vissl/model_zoo/pirl_jigsaw_4node_pirl_jigsaw_4node_resnet_22_07_20.34377f59"
    "/model_final_checkpoint_phase799.torch",
    "mocov2": f"{_FAIR}/moco/moco_checkpoints/moco_v2_800ep/moco_v2_800ep_pretrain.pth.tar",
    "swav": f"{_FAIR}/deepcluster/swav_800ep_pretrain.pth.tar",
}
HUB_ALTERNATIVE = (
    "Download the file on another machine and give its path with --weights (MODEL.WEIGHTS). Or "
    "start from hf://facebook/detr-resnet-50, a COCO-trained ResNet-50 without heads."
)
_HUB_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_HUB_CONFIGS = ("config.json", "preprocessor_config.json")


def fetch(spec: str) -> Path:
    """The local file that `spec` names, downloaded and cached if it is remote."""
    scheme, is_remote, name = spec.partition("://")
    if not is_remote:
        return _local_file(Path(spec).expanduser())
    if scheme == "pretrained":
        if name not in OFFICIAL_DOWNLOADS:
            raise UserError(f"{spec} is unknown. Choose from {', '.join(OFFICIAL_DOWNLOADS)}.")
        return fetch(OFFICIAL_DOWNLOADS[name])
    try:
        path = _from_hub(name) if scheme == "hf" else Path(PathManager.get_local_path(spec))
    except Exception as error:  # The hub, its HTTP client and the catalog share no base class.
        message = f"Cannot fetch {spec}: {error}"
        if scheme != "hf":
            message += f"\n{HUB_ALTERNATIVE}"
        raise UserError(message) from error
    return _local_file(path)


def _from_hub(name: str) -> Path:
    parts = name.strip("/").split("/", 2)
    if len(parts) < 2:
        raise ValueError("write it as hf://owner/name, and maybe @revision and /file")
    repository, _, revision = "/".join(parts[:2]).partition("@")
    download = partial(hf_hub_download, repository, revision=unquote(revision) or None)
    *preferred, last = parts[2:] or _HUB_WEIGHTS
    weights = None
    for file in preferred:
        with suppress(EntryNotFoundError):
            weights = weights or download(file)
    weights = weights or download(last)
    # The configs land beside the weights, where `find_weights` looks.
    for config in _HUB_CONFIGS:
        try:
            if "pretrained_cfg" in json.loads(Path(download(config)).read_bytes()):
                break  # timm's says it all.
        except LocalEntryNotFoundError as error:
            # Offline, a file is absent only if the hub has said so before.
            if (
                try_to_load_from_cache(repository, config, revision=unquote(revision) or None)
                is None
            ):
                raise ValueError(
                    f"its {config}, which gives the preprocessing, is not in the cache, and the "
                    "hub cannot be reached"
                ) from error
        except EntryNotFoundError:
            pass
    return Path(weights)


def _local_file(path: Path) -> Path:
    if path.is_file():
        return path
    if not path.is_dir():
        raise UserError(f"The weights {path} do not exist.")
    names = ("model.pth", *_HUB_WEIGHTS)
    for name in names:
        if (path / name).is_file():
            return path / name
    raise UserError(f"{path} holds no checkpoint and none of {', '.join(names)}. Name the file.")
