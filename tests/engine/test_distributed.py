import socket
import subprocess
import sys

import pytest
import torch

from repadapter_d2.engine import RunFolder, load_config

from ..support import ROOT, evaluate, load, python, train_arguments


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.mark.slow
def test_two_ranks_agree_and_merged_scores_what_they_reported(trained, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    ranks = ["-m", "tests.engine.two_ranks", trained, tmp_path]
    python(*torchrun, "--master-port", free_port(), *ranks, cwd=ROOT)
    for norm in ("BN", "SyncBN"):
        first, second = (load(tmp_path / f"{norm}_{rank}.pth") for rank in (0, 1))
        torch.testing.assert_close(first, second, rtol=0, atol=0)
        reported = RunFolder(tmp_path / norm).read_metrics()[-1]
        scores = evaluate(
            load_config(tmp_path / norm / "config.yaml"), str(tmp_path / norm / "merged")
        )
        assert reported["bbox/AP50"] > 1
        for task in ("bbox", "segm"):
            assert scores[task]["AP"] == pytest.approx(reported[f"{task}/AP"], abs=0.05)


@pytest.mark.slow
def test_two_machines(scenes, tmp_path):
    flags = [
        "--num-machines",
        "2",
        "--dist-url",
        f"tcp://127.0.0.1:{free_port()}",
        "--machine-rank",
    ]
    settings = {"SOLVER.REFERENCE_WORLD_SIZE": 1, "SOLVER.MAX_ITER": 6}
    commands = (train_arguments(scenes, tmp_path, settings, [*flags, rank]) for rank in "01")
    machines = [subprocess.Popen([sys.executable, "-m", "repadapter_d2", *c]) for c in commands]
    try:
        assert [machine.wait(200) for machine in machines] == [0, 0]
    finally:
        for machine in machines:
            machine.kill()
    solver = load_config(tmp_path / "config.yaml").SOLVER
    assert (solver.IMS_PER_BATCH, solver.MAX_ITER, solver.BASE_LR) == (4, 3, 0.004)
    assert (tmp_path / "merged/model.pth").exists()


@pytest.mark.slow
def test_ranks_with_loader_workers_print_no_traceback(scenes, tmp_path):
    settings = {"SOLVER.IMS_PER_BATCH": 4, "DATALOADER.NUM_WORKERS": 1}
    arguments = train_arguments(scenes, tmp_path, settings, ["--num-gpus", "2"])
    assert "Traceback" not in python("-m", "repadapter_d2", *arguments).stderr
