"""The one place that tells a run folder, a checkpoint, merged/ and another trainer's file apart."""

import contextlib
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode

from .. import pretrained
from ..config import stored_config
from ..errors import UserError
from ..logs import logger
from ..modeling.builders import twin
from .checkpoint import Checkpoint, probe_image
from .folder import RunFolder
from .stock import OPTIONAL, merged_file

#: A merged model is a fine-tuned one with fixed statistics.
PLAIN = {"MODEL.TRANSFER.METHOD": "finetune", "MODEL.RESNETS.NORM": "FrozenBN"}


class Stored:
    """A weights file. A run folder means its last checkpoint or, `deployed`, its merged/."""

    def __init__(self, source: str | Path, deployed: bool = False) -> None:
        folder = RunFolder(source)
        if deployed and (folder.merged / "model.pth").is_file():
            if not folder.summary.exists():
                logger.warning(f"{source} is unfinished: using its merged/, which may lag behind.")
            source = folder.merged
        elif folder.path.is_dir():
            source = folder.last_checkpoint() or source
        self.path = pretrained.fetch(str(source))
        self.content = pretrained.read_file(self.path)
        self.config_file = RunFolder(self.path.parent).config
        keys = self.content.keys() if isinstance(self.content, dict) else set()
        self.is_checkpoint = Checkpoint.recognises(self.content)
        self.is_merged = "repadapter" in keys and self.config_file.is_file()
        self.is_ours = self.is_checkpoint or self.is_merged
        self.is_another_trainers = {"model", "iteration"} <= keys and not self.is_checkpoint

    def model(self, cfg: CfgNode | None = None) -> Checkpoint:
        """The whole trained model. Another trainer's file holds no config, so it needs `cfg`."""
        if self.is_checkpoint:
            return Checkpoint.load(self.path, self.content)
        if self.is_merged:
            cfg = stored_config(self._merged_settings(), PLAIN)
        elif cfg is None or not self.is_another_trainers:
            raise UserError(
                f"{self.path} is neither a training checkpoint nor a merged model with its "
                "config.yaml. Give a run folder, its merged/ or a model_*.pth."
            )
        step = self.content.get("iteration", -1) + 1
        return Checkpoint(self.content["model"], cfg, step, {}, probe_image(), True, 1, {}, 0)

    def weights(self, cfg: CfgNode) -> pretrained.Weights:
        """What a new model can take from the file."""
        content = merged_file(*self.model().detector()) if self.is_checkpoint else self.content
        return pretrained.find_weights(content, self.path, cfg)

    def _merged_settings(self) -> dict[str, Any]:
        try:
            settings = yaml.safe_load(self.config_file.read_bytes())
            backbone = settings["MODEL"].get("BACKBONE", {}).get("NAME", "build_resnet_backbone")
        except (yaml.YAMLError, TypeError, KeyError) as error:
            raise UserError(f"Cannot read the config {self.config_file}: {error}") from error
        settings["MODEL.BACKBONE.NAME"] = twin(backbone)
        about = self.content["repadapter"]
        settings |= {key: about[name] for name, key in OPTIONAL.items() if name in about}
        return {
            "DATASETS": self._data_of_its_run(),
            **settings,
            "DATASETS.CLASSES": about["classes"],
        }

    def _data_of_its_run(self) -> dict[str, Any]:
        folder = RunFolder(self.path.parent.parent)
        with contextlib.suppress(OSError, yaml.YAMLError, TypeError, KeyError):
            if folder.metrics.exists():
                return yaml.safe_load(folder.config.read_bytes())["DATASETS"]
        return {}
