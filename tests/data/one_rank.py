"""One of two processes that check and score data together: `one_rank RANK FOLDER`."""

import functools
import json
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
from detectron2.data import DatasetCatalog
from detectron2.utils import comm

from repadapter_d2.engine.launch import process_group
from repadapter_d2.evaluation.evaluate import build_evaluator
from repadapter_d2.utils.errors import UserError

from .predictions import damaged, prepared


def check_and_score(rank, folder):
    # Beside NCCL, Detectron2 has such a second group, and the main rank may be slower than it.
    impatient = torch.distributed.new_group(backend="gloo", timeout=timedelta(seconds=2))
    comm._get_global_gloo_group = functools.cache([impatient].pop)
    time.sleep(3 * (rank == 0))
    cfg = prepared(folder / "good", masks=True)
    evaluator = build_evaluator(cfg, cfg.DATASETS.TEST[0])
    for record in DatasetCatalog.get(cfg.DATASETS.TEST[0])[rank::2]:
        evaluator.process([record], [{"instances": damaged(record)}])
    scores = evaluator.evaluate()
    try:
        prepared(folder / "bad")
    except UserError as error:
        (folder / f"{rank}.json").write_text(json.dumps({"scores": scores, "error": str(error)}))


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    with process_group(
        False, rank, 2, init_method=f"file://{folder}/store", rank=rank, world_size=2
    ):
        check_and_score(rank, folder)
