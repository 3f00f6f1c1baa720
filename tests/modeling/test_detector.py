import copy

import pytest
import torch
from detectron2.modeling import build_model
from detectron2.utils.events import EventStorage

from repadapter_d2.data.loader.batches import Batches
from repadapter_d2.engine import Checkpoint, solver
from repadapter_d2.modeling.detector import build_detector

from ..support import assert_close, prepare_data, starting_weights, tiny_config

GROUP_NORM_HEADS = {
    f"MODEL.ROI_{head}_HEAD.{key}": value
    for head in ("BOX", "MASK")
    for key, value in {"NUM_CONV": 2, "CONV_DIM": 64, "NORM": "GN"}.items()
}


def trained_detector_and_batch(trained, fuse=True):
    model, cfg = Checkpoint.load(trained / "model_final.pth").detector()
    cfg.MODEL.TRANSFER.REP_ADAPTER.FUSE = fuse
    # At 64 px res5's statistics come from eight pixels, and amplify any rounding.
    cfg.INPUT.MIN_SIZE_TRAIN, cfg.SOLVER.IMS_PER_BATCH = (192,), 4
    detector = build_detector(cfg)
    detector.load_state_dict(model.state_dict())
    prepare_data(cfg)
    with Batches(cfg).stream("training") as batches:
        return cfg, detector, next(batches)


@pytest.mark.slow
def test_a_whole_step_in_bfloat16_is_near_float32(trained, monkeypatch):
    cfg, model, batch = trained_detector_and_batch(trained)
    proposals, features = [], []

    def same_proposals(_, __, output):
        proposals.append(copy.deepcopy(output[0]))
        return copy.deepcopy(proposals[0]), output[1]

    def same_features(_, __, output):
        features.append(output)
        return {name: features[0][name].detach().to(x.dtype) for name, x in output.items()}

    def step(dtype):  # bfloat16 is emulated, where the processor lacks it.
        monkeypatch.setattr(solver, "autocast_dtype", lambda _: dtype)
        torch.manual_seed(0)
        with EventStorage():
            losses = solver.Solver(cfg, model).backward(model, batch)
        assert all(loss.dtype == torch.float32 for loss in losses.values())
        gradient = torch.cat([p.grad.flatten() for p in model.roi_heads.parameters()])
        return sum(losses.values()).item(), gradient

    # All take float32's proposals, so that the losses differ by rounding and not by sampling.
    model.proposal_generator.register_forward_hook(same_proposals)
    (exact_loss, _), (rounded_loss, _) = step(None), step(torch.bfloat16)
    assert rounded_loss == pytest.approx(exact_loss, rel=0.03)
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)

    # A nearly random ResNet on batch statistics grows any rounding to a tenth of its output and
    # more, in PyTorch's own layers too. The next test judges that part, and this one the heads.
    model.backbone.register_forward_hook(same_features)
    (_, exact_gradient), (_, rounded_gradient) = step(None), step(torch.bfloat16)
    assert torch.cosine_similarity(exact_gradient, rounded_gradient, 0) > 0.98


@pytest.mark.slow
def test_the_fused_backbone_rounds_no_worse_in_bfloat16_than_two_plain_branches(trained):
    errors = {}
    for fuse in (False, True):
        _, model, batch = trained_detector_and_batch(trained, fuse)
        images = model.preprocess_image(batch).tensor
        exact = model.backbone(images)
        with torch.autocast("cpu", torch.bfloat16):
            rounded = model.backbone(images)
        errors[fuse] = torch.stack([(rounded[name] - exact[name]).norm() for name in exact])
    assert (errors[True] < 1.25 * errors[False]).all()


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


@pytest.mark.parametrize("heads", [{}, GROUP_NORM_HEADS], ids=["plain", "GroupNorm"])
def test_a_seed_gives_the_mask_head_its_stock_weights(scenes, heads):
    cfg, states = tiny_config(scenes, "unused", heads), []
    starting_weights(cfg)
    for build in (build_detector, build_model):
        torch.manual_seed(0)
        mask_head = build(cfg).roi_heads.mask_head
        assert all(parameter.requires_grad for parameter in mask_head.parameters())
        states.append(mask_head.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)
