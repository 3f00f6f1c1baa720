"""One of two processes that check and score data together: `one_rank RANK FOLDER`."""

import json
import sys
from pathlib import Path

import torch.distributed
from detectron2.data import DatasetCatalog

from repadapter_d2.errors import UserError
from repadapter_d2.evaluation import build_evaluator

from .predictions import damaged, prepared

if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    cfg = prepared(folder / "good", masks=True)
    evaluator = build_evaluator(cfg, cfg.DATASETS.TEST[0], None)
    for record in DatasetCatalog.get(cfg.DATASETS.TEST[0])[rank::2]:
        evaluator.process([record], [{"instances": damaged(record)}])
    scores = evaluator.evaluate()
    try:
        prepared(folder / "bad")
    except UserError as error:
        (folder / f"{rank}.json").write_text(json.dumps({"scores": scores, "error": str(error)}))
    torch.distributed.destroy_process_group()
