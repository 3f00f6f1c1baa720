"""Download weights from the Hugging Face hub, with the configs that give their preprocessing."""

from contextlib import suppress
from pathlib import Path, PurePosixPath

from huggingface_hub import HfUri, hf_hub_download, parse_hf_uri, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, HfUriError, LocalEntryNotFoundError

#: The names of a model folder's weights, in order of preference.
HUB_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
HUB_CONFIGS = ("config.json", "preprocessor_config.json")


def download_from_hub(address: str) -> Path:
    """Download the file or model folder at an hf:// address, and return the weights' path."""
    try:
        uri = parse_hf_uri(address.rstrip("/"))
    except HfUriError as error:
        raise ValueError(
            f"write it as hf://owner/name, and maybe @revision and /file. {error}"
        ) from error
    if uri.is_bucket:
        raise ValueError("a bucket is not supported. Download the file, and give its path")

    names = [str(PurePosixPath(uri.path_in_repo, name)) for name in HUB_WEIGHTS]
    if uri.path_in_repo:
        names.insert(0, uri.path_in_repo)
    name, weights = _download_first(uri, names)

    folders = PurePosixPath(name).parents
    for config_name in HUB_CONFIGS:
        config = _download_config(uri, [str(folder / config_name) for folder in folders])
        if config and _is_timm_config(config):
            break
    if weights.suffix in (".pth", ".pkl"):  # A Detectron2 detector may have its config beside it.
        with suppress(EntryNotFoundError):
            _download_first(uri, [str(folders[0] / "config.yaml")])
    return weights


def find_hub_configs(weights: Path) -> list[Path]:
    """Return the configs beside a weights file or, in the hub's cache, the nearest above it."""
    folders = [weights.parent]
    for depth, folder in enumerate(weights.parents):
        if folder.parent.name == "snapshots" and "--" in folder.parent.parent.name:
            folders = list(weights.parents)[: depth + 1]  # Up to the repository's root.
    configs = []
    for name in HUB_CONFIGS:
        if nearest := next((f / name for f in folders if (f / name).is_file()), None):
            configs.append(nearest)
            if _is_timm_config(nearest):
                break
    return configs


def _download_first(uri: HfUri, names: list[str]) -> tuple[str, Path]:
    """Download the first of `names` that the repository has. Return that name, and the file."""
    errors = []
    for name in names:
        try:
            path = hf_hub_download(uri.id, name, repo_type=uri.type, revision=uri.revision)
        except EntryNotFoundError as error:
            errors.append(error)
        else:
            if Path(path).is_file():  # The cache answers for a folder too.
                return name, Path(path)
    raise errors[0]


def _download_config(uri: HfUri, names: list[str]) -> Path | None:
    """Download the first of `names` that exists. Fail if, offline, that cannot be known."""
    for name in names:
        try:
            return _download_first(uri, [name])[1]
        except LocalEntryNotFoundError as error:
            # Offline, a file is absent only if the hub has said so before.
            cached = try_to_load_from_cache(uri.id, name, revision=uri.revision, repo_type=uri.type)
            if cached is None:
                raise ValueError(
                    f"its {name}, which gives the preprocessing, is not in the cache, and the hub "
                    "cannot be reached"
                ) from error
        except EntryNotFoundError:
            pass
    return None


def _is_timm_config(path: Path) -> bool:
    """Return whether this is timm's config.json, which gives all of the preprocessing."""
    return b'"pretrained_cfg"' in path.read_bytes()
