"""The optimizer, losses, augmentations and hooks of the recipe."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from detectron2.data import transforms as T
from detectron2.engine import HookBase
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torchvision.ops import generalized_box_iou

import repadapter_d2
from repadapter_d2.data.loader.batches import Batches
from repadapter_d2.engine import Checkpoint, RunFolder
from repadapter_d2.engine.muon import Muon, orthogonalised
from repadapter_d2.engine.solver import Solver
from repadapter_d2.modeling.detector import build_detector

from ..support import CONFIG, TINY, assert_close, prepare_data, starting_weights, tiny_config


def prepared(data, settings):
    cfg = tiny_config(data, "unused", settings)
    starting_weights(cfg)
    prepare_data(cfg)
    return cfg


def edited(scenes, folder, edit):
    shutil.copytree(scenes, folder)
    for name in ("train.json", "val.json"):
        labels = json.loads((folder / name).read_text())
        edit(labels)
        (folder / name).write_text(json.dumps(labels))
    return folder


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs PyTorch 2.9")
@pytest.mark.parametrize("shape", [(8, 3, 3, 3), (40, 6, 1, 1), (12, 30)])
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_muon_follows_pytorchs_on_the_flattened_kernel(shape, precision):
    start, vector = torch.randn(shape), torch.randn(5)
    ours = [torch.nn.Parameter(x.clone()) for x in (start, vector)]
    theirs = [torch.nn.Parameter(x.clone()) for x in (start.flatten(1), vector)]
    settings = {"lr": 0.01, "weight_decay": 0.1}
    optimizers = [
        Muon([{"params": [p], "muon": p.dim() > 1} for p in ours], precision, **settings),
        torch.optim.Muon(theirs[:1], adjust_lr_fn="match_rms_adamw", **settings),
        torch.optim.AdamW(theirs[1:], **settings),
    ]
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.view_as(b).clone()
        for optimizer in optimizers:
            optimizer.step()
    assert torch.equal(ours[1], theirs[1])
    # PyTorch's runs in bfloat16.
    assert_close((ours[0] - start).flatten(1), theirs[0] - start.flatten(1), 0.05)


@pytest.mark.parametrize("decay", [0, 0.5, 1, 2, 4])
def test_muon_in_bfloat16_stays_near_the_polynomial_on_any_spectrum(decay):
    left, right = (torch.linalg.qr(torch.randn(side, 64))[0] for side in (64, 600))
    values = F.normalize(torch.arange(1, 65.0) ** -decay, dim=0)
    x = (left * values @ right.T).bfloat16()
    update = orthogonalised([x])[0]
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    # The iterations lift rounding noise too, so the plain ones in bfloat16 set the scale.
    ours, plain = (torch.linalg.matrix_norm(y - left * values @ right.T, 2) for y in (update, x))
    assert ours < plain + 0.1


@pytest.mark.parametrize("shape", [(16, 200), (16, 20), (90, 8)])
@pytest.mark.parametrize("rank", [0, 1, 3, 8])
def test_muon_on_a_batch_maps_each_singular_value_by_the_polynomial(shape, rank):
    # Real gradients have a few large singular values, and many near 0.
    factors = (
        torch.randn(3, shape[0], rank) * 0.1 ** torch.arange(rank),
        torch.randn(3, rank, shape[1]),
    )
    gradients = torch.bmm(*factors) * torch.tensor([1e-6, 1, 1e4])[:, None, None]
    kernels = [torch.nn.Parameter(torch.zeros(shape)) for _ in gradients]
    for kernel, gradient in zip(kernels, gradients, strict=True):
        kernel.grad = gradient.clone()
    Muon([{"params": kernels, "muon": True}], lr=1).step()
    for kernel, gradient in zip(kernels, gradients, strict=True):
        left, values, right = torch.linalg.svd(gradient.double(), full_matrices=False)
        values /= values.norm().clamp(min=1e-30)
        for _ in range(5):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        assert_close(kernel, -0.2 * max(shape) ** 0.5 * (left * values) @ right, 0.01)


def test_muon_takes_the_hidden_kernels_outside_the_resnet_which_has_its_own_rate(scenes):
    cfg = prepared(scenes, {"SOLVER.OPTIMIZER": "Muon", "SOLVER.BACKBONE_LR_FACTOR": 0.1})
    model = build_detector(cfg)
    groups = {p: g for g in Solver(cfg, model).optimizer.param_groups for p in g["params"]}
    named = {name: groups[p] for name, p in model.named_parameters() if p.requires_grad}
    hidden = {name.split(".")[-2].rstrip("12345") for name, g in named.items() if g["muon"]}
    assert hidden == {"fpn_lateral", "fpn_output", "conv", "fc", "mask_fcn", "deconv"}
    rates = {("bottom_up" in name, group["initial_lr"]) for name, group in named.items()}
    assert rates == {(True, 0.002 * 0.1), (False, 0.002)}


@pytest.mark.parametrize("agnostic", [True, False])
def test_the_box_losses_by_hand(scenes, agnostic):
    cfg = prepared(scenes, {"MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": agnostic})
    layer = build_detector(cfg).roi_heads.box_predictor
    start, true = torch.tensor([[0.0, 0, 10, 10]] * 2), torch.tensor([[5.0, 0, 15, 20]] * 2)
    proposals = Instances((64, 64), proposal_boxes=Boxes(start), gt_boxes=Boxes(true))
    proposals.gt_classes = torch.tensor([2, 4])  # An object and background
    scores, deltas = torch.randn(2, 5), torch.zeros(2, 4 if agnostic else 16)
    deltas[0, 0 if agnostic else 8] = 5  # Moves it by half of its width, onto half of the object.
    with EventStorage():
        losses = layer.losses((scores, deltas), [proposals])
    log = scores.log_softmax(1)
    assert_close(losses["loss_cls"], -(log[0, 2] / 2 + log[0, 4] / 2 + log[1, 4]) / 2, 1e-6)
    giou = generalized_box_iou(torch.tensor([[5.0, 0, 15, 10]]), true[:1])[0, 0]
    assert_close(losses["loss_giou"], 2 * (1 - giou) / 2, 1e-6)


def test_accumulation_equals_the_larger_batch_with_fixed_statistics(scenes, monkeypatch):
    # Detectron2 samples anchors and proposals from one generator, in an order that parts change.
    monkeypatch.setattr(torch, "randperm", lambda n, **_: torch.arange(n))
    settings = {"MODEL.RESNETS.NORM": "FrozenBN", "MODEL.FPN.NORM": "", "MODEL.MASK_ON": False}
    settings |= {"SOLVER.IMS_PER_BATCH": 4, "MODEL.PIXEL_STD": [5000.0] * 3}
    cfg = prepared(scenes, settings)
    model, results = build_detector(cfg), []
    with Batches(cfg).stream("training") as batches:
        batch = next(batches)
    for parts in (1, 2, 4):
        cfg.SOLVER.ACCUMULATE = parts
        model.zero_grad()
        with EventStorage():
            losses = Solver(cfg, model).backward(model, batch)
        gradient = torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
        results.append((torch.stack(list(losses.values())), gradient))
    for losses, gradient in results[1:]:
        assert_close(losses, results[0][0], 1e-5)
        assert_close(gradient, results[0][1], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("polygons", [True, False])
def test_background_images_are_trained_on_with_crops_and_masks(scenes, tmp_path, polygons):
    def edit(labels):
        labels["annotations"] = [x for x in labels["annotations"] if x["image_id"] <= 4]
        for x in labels["annotations"] if polygons else []:
            left, top, width, height = x["bbox"]
            x["segmentation"] = [[left, top, left + width, top, left, top + height]]

    class Count(HookBase):
        def before_train(self):
            self.trainer.model.register_forward_pre_hook(
                lambda model, x: (
                    (model.training and seen.append([len(i["instances"]) for i in x[0]])) or None
                )
            )

    data, seen = edited(scenes, tmp_path / "data", edit), []
    options = TINY | {"INPUT.CROP.ENABLED": True, "INPUT.CROP.SIZE": [0.5, 0.5]}
    repadapter_d2.train(
        CONFIG, data, tmp_path / "run", options | {"SOLVER.MAX_ITER": 12}, [], [Count()]
    )
    assert sum(count == 0 for batch in seen for count in batch) >= 20 and [0, 0] in seen
    assert any(map(any, seen))


def test_leaving_background_images_out_is_said(scenes, tmp_path, caplog):
    def edit(labels):
        labels["annotations"] = [x for x in labels["annotations"] if x["image_id"] > 3]

    data = edited(scenes, tmp_path / "data", edit)
    assert len(Batches(prepared(data, {"DATALOADER.FILTER_EMPTY_ANNOTATIONS": True})).records) == 21
    assert "3 training images have no objects" in caplog.text


@pytest.mark.slow
def test_old_classes_survive_a_new_one(trained, scenes, tmp_path):
    def edit(labels):  # It sorts first, so every old class gets another index.
        labels["categories"].append({"id": 9, "name": "added"})
        extra = {"id": 999, "category_id": 9, "bbox": labels["annotations"][0]["bbox"]}
        labels["annotations"].append(labels["annotations"][0] | extra)

    data = edited(scenes, tmp_path / "data", edit)
    options = {"MODEL.WEIGHTS": trained / "merged", "SOLVER.MAX_ITER": 1, "SOLVER.BASE_LR": 1e-9}
    options |= {"INPUT.MIN_SIZE_TEST": 64, "MODEL.FPN.NORM": "FrozenBN", "MODEL.DEVICE": "cpu"}
    options |= {"MODEL.RPN.POST_NMS_TOPK_TEST": 30, "MODEL.ROI_BOX_HEAD.NORM": "FrozenBN"}
    options |= {"TEST.DETECTIONS_PER_IMAGE": 20}  # As the old run was scored.
    old, new = (
        repadapter_d2.Run(trained),
        repadapter_d2.train(None, data, tmp_path / "run", options),
    )
    before, after = (
        np.mean([run.summary["scores"]["bbox"][f"AP-{name}"] for name in old.classes])
        for run in (old, new)
    )
    assert new.classes == ["added", *old.classes]
    assert before > 0 and after == pytest.approx(before, rel=0.01)


@pytest.mark.parametrize("key", ["VERTICAL_FLIP", "QUARTER_TURNS", "SCALE_JITTER", "COLOR_JITTER"])
def test_an_augmentation_varies_the_image_and_keeps_its_labels_on_it(scenes, key):
    settings = {f"INPUT.{key}": 0.3 if "JITTER" in key else True, "INPUT.RANDOM_FLIP": "none"}
    augmentations = Batches(prepared(scenes, settings)).mapper.augmentations
    image, seen = np.full((64, 96, 3), 40, np.uint8), set()
    image[8:24, 16:48] = 200
    np.random.seed(0)
    for _ in range(20):
        sample = T.AugInput(image.copy(), boxes=np.array([[16.0, 8, 48, 24]]))
        augmentations(sample)
        rows, columns = (
            sample.image[..., 0] > (int(sample.image.min()) + int(sample.image.max())) / 2
        ).nonzero()
        extent = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert np.abs(sample.boxes[0] - extent).max() <= 1
        seen.add(sample.image.tobytes())
    assert len(seen) == 2 if key == "VERTICAL_FLIP" else len(seen) >= 4


def test_a_batchs_images_are_reshaped_alike_and_so_need_no_padding(scenes, tmp_path):
    settings = {"INPUT.SCALE_JITTER": 0.25, "INPUT.QUARTER_TURNS": True}
    mapper = Batches(prepared(scenes, settings | {"INPUT.MIN_SIZE_TRAIN": (64,)})).mapper
    Image.new("RGB", (120, 96)).save(tmp_path / "wide.png")
    np.random.seed(0)
    batches = [mapper.batch([{"file_name": str(tmp_path / "wide.png")}] * 3) for _ in range(100)]
    shapes = [{each["image"].shape[1:] for each in batch} for batch in batches]
    assert all(len(each) == 1 for each in shapes)
    seen = set.union(*shapes)
    assert {height > width for height, width in seen} == {True, False}
    assert 48 <= min(map(min, seen)) <= 50 and 78 <= max(map(min, seen)) <= 80


@pytest.mark.slow
def test_early_stopping_ends_the_run_at_its_checkpoint(scenes, tmp_path):
    options = TINY | {"SOLVER.MAX_ITER": 50, "TEST.EVAL_PERIOD": 2, "SOLVER.PATIENCE": 2}
    options |= {"MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.999}  # So AP stays at 0.
    for _ in range(2):
        assert (
            repadapter_d2.train(CONFIG, scenes, tmp_path, options, resume=True).summary["steps"]
            == 6
        )
    folder = RunFolder(tmp_path)
    assert folder.last_checkpoint() == folder.final and Checkpoint.load(folder.final).step == 6


@pytest.mark.slow
def test_a_run_has_a_picture_of_its_batch_and_tensorboards_curves(trained):
    width, height = Image.open(trained / "batch.jpg").size
    assert width / height == pytest.approx(4 / 2, rel=0.1)  # Eight squares, and the legend.
    events = EventAccumulator(str(trained / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("segm/AP")] == [49, 99]
