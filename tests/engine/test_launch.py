import pytest
import torch
import torch.multiprocessing as mp
from detectron2.utils import comm

from repadapter_d2.engine.launch import worker
from repadapter_d2.utils.errors import UserError

from ..threads import assert_ended, threads


def one_of_two_ranks(rank, store, refuses, errors):
    before, started = threads(), set()

    def job():
        started.update(threads() - before)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        model(torch.ones(2)).sum().backward()
        assert comm.all_gather(rank) == [0, 1]
        if refuses:
            raise UserError("Refused.")

    worker(rank, job, False, 0, 2, f"file://{store}", 1, errors)
    assert_ended(started)


@pytest.mark.slow
@pytest.mark.parametrize("refuses", [False, True])
def test_a_rank_leaves_no_thread_to_abort_its_exit(tmp_path, refuses):
    errors = mp.get_context("spawn").SimpleQueue()
    mp.spawn(one_of_two_ranks, (tmp_path / "store", refuses, errors), nprocs=2)
    reported = []
    while not errors.empty():
        reported.append(str(errors.get()))
    assert reported == (["Refused."] * 2 if refuses else [])
