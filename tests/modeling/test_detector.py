import pytest
import torch
from detectron2.modeling import build_model
from detectron2.utils.events import EventStorage

from repadapter_d2.data import prepare_data
from repadapter_d2.data.batches import Batches
from repadapter_d2.engine import Checkpoint, solver
from repadapter_d2.modeling.detector import build_detector
from repadapter_d2.plan.decide import starting_weights

from ..support import assert_close, tiny_config


def test_a_whole_step_in_bfloat16_is_near_float32(trained, monkeypatch):
    model, cfg = Checkpoint.load(trained / "model_final.pth").detector()
    cfg.MODEL.TRANSFER.REP_ADAPTER.FUSE = True
    fused = build_detector(cfg)
    fused.load_state_dict(model.state_dict())
    prepare_data(cfg)
    with Batches(cfg).stream("training") as batches:
        batch = next(batches)
    losses = []
    for dtype in (None, torch.bfloat16):  # Emulated, where the processor lacks it.
        monkeypatch.setattr(solver, "autocast_dtype", lambda _, dtype=dtype: dtype)
        torch.manual_seed(0)
        with EventStorage():
            losses.append(solver.Solver(cfg, fused).backward(fused, batch))
    assert all(loss.dtype == torch.float32 for loss in losses[1].values())
    assert sum(losses[1].values()).item() == pytest.approx(sum(losses[0].values()).item(), rel=0.3)
    assert all(p.grad.isfinite().all() for p in fused.parameters() if p.requires_grad)


def test_the_fast_detector_has_the_stock_ones_losses_and_gradients(scenes):
    cfg = tiny_config(scenes, "unused", {"MODEL.TRANSFER.METHOD": "finetune"})
    starting_weights(cfg)
    prepare_data(cfg)
    ours, stock = build_detector(cfg), build_model(cfg)
    stock.load_state_dict(ours.state_dict())
    with Batches(cfg).stream("training") as batches:
        batch = next(batches)
    for model in (ours, stock):
        torch.manual_seed(0)
        with EventStorage():
            sum(model(batch).values()).backward()
    for mine, theirs in zip(ours.parameters(), stock.parameters(), strict=True):
        assert_close(mine.grad, theirs.grad, 1e-3)
