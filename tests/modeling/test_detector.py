import copy

import pytest
import torch
from detectron2.modeling import build_model
from detectron2.utils.events import EventStorage

from repadapter_d2.data.batches import Batches
from repadapter_d2.engine import Checkpoint, solver
from repadapter_d2.modeling.detector import build_detector

from ..support import assert_close, prepare_data, starting_weights, tiny_config

GROUP_NORM_HEADS = {
    f"MODEL.ROI_{head}_HEAD.{key}": value
    for head in ("BOX", "MASK")
    for key, value in {"NUM_CONV": 2, "CONV_DIM": 64, "NORM": "GN"}.items()
}


@pytest.mark.slow
def test_a_whole_step_in_bfloat16_is_near_float32(trained, monkeypatch):
    model, cfg = Checkpoint.load(trained / "model_final.pth").detector()
    cfg.MODEL.TRANSFER.REP_ADAPTER.FUSE = True
    # At 64 px res5's statistics come from eight pixels, and amplify any rounding.
    cfg.INPUT.MIN_SIZE_TRAIN, cfg.SOLVER.IMS_PER_BATCH = (192,), 4
    fused = build_detector(cfg)
    fused.load_state_dict(model.state_dict())
    prepare_data(cfg)
    with Batches(cfg).stream("training") as batches:
        batch = next(batches)
    # Both take float32's proposals, so that the losses differ by rounding and not by sampling.
    proposals, losses, gradients = [], [], []

    def same_proposals(_, __, output):
        proposals.append(copy.deepcopy(output[0]))
        return copy.deepcopy(proposals[0]), output[1]

    fused.proposal_generator.register_forward_hook(same_proposals)
    for dtype in (None, torch.bfloat16):  # Emulated, where the processor lacks it.
        monkeypatch.setattr(solver, "autocast_dtype", lambda _, dtype=dtype: dtype)
        torch.manual_seed(0)
        with EventStorage():
            losses.append(solver.Solver(cfg, fused).backward(fused, batch))
        gradients.append(torch.cat([p.grad.flatten() for p in fused.roi_heads.parameters()]))
    assert all(loss.dtype == torch.float32 for loss in losses[1].values())
    assert sum(losses[1].values()).item() == pytest.approx(sum(losses[0].values()).item(), rel=0.03)
    assert torch.cosine_similarity(*gradients, 0) > 0.98
    assert all(p.grad.isfinite().all() for p in fused.parameters() if p.requires_grad)


@pytest.mark.parametrize("heads", [{}, GROUP_NORM_HEADS], ids=["plain", "GroupNorm"])
def test_the_fast_detector_has_the_stock_ones_losses_and_gradients(scenes, heads):
    cfg = tiny_config(scenes, "unused", {"MODEL.TRANSFER.METHOD": "finetune"} | heads)
    cfg.MODEL.ROI_BOX_HEAD.update(IOU_TARGET=False, GIOU_WEIGHT=0.0)  # The stock losses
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
