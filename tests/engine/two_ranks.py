"""Run under torchrun: trains with BN and with SyncBN, and saves each rank's final state."""

import sys
from pathlib import Path

import torch
from detectron2.utils import comm

from repadapter_d2.engine import launch, load_config, trainer
from repadapter_d2.modeling.detector import Float32SyncBatchNorm

from ..support import train
from ..threads import assert_ended, threads


def job():
    started.update(threads() - others)
    assert (comm.get_local_rank(), comm.get_local_size()) == (comm.get_rank(), 2)
    torch.manual_seed(0)
    x = (torch.randn(4, 64, 8, 8) + 30).bfloat16()
    normalised = Float32SyncBatchNorm(64, stats_mode="N")(x)
    torch.testing.assert_close(
        normalised.float(), torch.nn.BatchNorm2d(64)(x.float()), atol=0.03, rtol=0
    )

    trained, output = map(Path, sys.argv[1:])
    models, build = [], trainer.build_detector
    trainer.build_detector = lambda cfg: models.append(build(cfg)) or models[-1]
    for norm in ("BN", "SyncBN"):
        overrides = ["MODEL.WEIGHTS", trained / "merged", "OUTPUT_DIR", output / norm]
        overrides += ["SOLVER.MAX_ITER", 3, "SOLVER.IMS_PER_BATCH", 4, "SOLVER.BASE_LR", 1e-4]
        overrides += ["MODEL.RESNETS.NORM", norm, "MODEL.FPN.NORM", norm]
        train(load_config(trained / "config.yaml", overrides))
        torch.save(models[-1].state_dict(), output / f"{norm}_{comm.get_rank()}.pth")


if __name__ == "__main__":
    others, started = threads(), set()
    launch(job, cuda=False)
    assert_ended(started)
