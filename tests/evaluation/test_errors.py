"""The matching, and the kinds of error that come from it."""

import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, BoxMode, Instances

from repadapter_d2.evaluation.errors import ERROR_KINDS, Kind, break_down_errors
from repadapter_d2.evaluation.report.analysis import Analysis

from .results import random_images, result_of, score_records

EXAMPLES = {
    Kind.MISSED: ([(0, 200)], []),
    Kind.BACKGROUND: ([], [(0, 500, 0.9)]),
    Kind.CLASS: ([(0, 200)], [(1, 200, 0.9)]),
    Kind.LOOSE: ([(0, 200)], [(0, 205, 0.9)]),
    Kind.DUPLICATE: ([(0, 200)], [(0, 200, 0.95), (0, 201, 0.9)]),
    Kind.BOTH: ([], [(0, 105, 0.9)]),
}


@pytest.mark.parametrize("kind", EXAMPLES)
def test_each_kind_of_error_is_counted_and_costs_all_that_is_lost(kind):
    objects, detections = EXAMPLES[kind]
    image = [(0, 0), (1, 100), *objects], [(0, 0, 0.6), (1, 100, 0.6), *detections]
    result = result_of([image] * 3, ["a", "b"])
    errors, lost = break_down_errors(result), 100 - result.scores["bbox"]["AP50"]
    expected = dict.fromkeys(ERROR_KINDS, 0) | {kind: 3}
    if kind == Kind.LOOSE:
        expected[Kind.MISSED] = 3
    assert {each: errors.counts(0.5)[each] for each in ERROR_KINDS} == expected
    assert lost > 5
    assert errors.ap50_lost == pytest.approx(dict.fromkeys(ERROR_KINDS, 0) | {kind: lost})


def test_the_confusion_matrix_and_the_best_threshold():
    detections = [(0, 0, 0.9), (0, 100, 0.8), (0, 200, 0.7), (1, 500, 0.3), (1, 600, 0.2)]
    result = result_of([([(0, 0), (1, 100), (0, 200), (1, 300)], detections)], ["a", "b"])
    assert result.threshold == pytest.approx(0.5, abs=0.011)
    assert Analysis(result, 0.25).class_confusion.tolist() == [[2, 0, 0], [1, 0, 1], [0, 1, 0]]


def test_a_wrong_class_does_not_take_an_object_from_its_true_positive():
    result = result_of([([(0, 0)], [(1, 0, 0.8), (0, 0, 0.4)])], ["a", "b"])
    matrices = [
        Analysis(result, threshold).class_confusion.tolist() for threshold in (0.3, 0.6, 0.9)
    ]
    assert matrices == [
        [[1, 0, 0], [0, 0, 0], [0, 1, 0]],
        [[0, 1, 0], [0, 0, 0], [0, 0, 0]],
        [[0, 0, 1], [0, 0, 0], [0, 0, 0]],
    ]


@pytest.mark.parametrize("seed", range(4))
def test_every_count_is_that_of_matching_only_the_detections_that_are_kept(seed):
    images, classes = random_images(seed, 15, 3), list("abc")
    analysis = Analysis(result_of(images, classes), 0.5)
    objects = analysis.errors.matches.object_counts.sum(axis=0)
    for index in (0, 24, 49, 79):
        threshold = analysis.thresholds[index]
        kept = [(labels, [x for x in found if x[2] >= threshold]) for labels, found in images]
        matches = result_of(kept, classes).matches["bbox"]
        true_positives = np.bincount(matches.label[matches.tp[0]], minlength=3)
        detections = np.bincount(matches.label[~matches.ignored[0]], minlength=3)

        matrix, kinds = analysis.matrix[..., index], analysis.kind_counts[:, index]
        assert matrix.diagonal().tolist() == [*true_positives, 0]
        assert (matrix.sum(axis=1)[:3] == objects).all()
        assert (matrix.sum(axis=0)[:3] == detections).all()
        assert kinds[Kind.MISSED] == matrix[:, 3].sum()
        assert kinds[Kind.CLASS] == matrix[:3, :3].sum() - true_positives.sum()
        for label in range(3):
            counts = analysis.class_counts(label)
            found = true_positives[label]
            assert counts.recall[0, index] == pytest.approx(100 * found / objects[label])
            assert counts.false_positives[index] == detections[label] - found


@pytest.mark.parametrize("seed", range(4))
def test_a_bootstrap_sample_scores_as_the_coco_api_scores_those_images(seed):
    images, times = random_images(seed, 12, 3), np.random.default_rng(seed).integers(3, size=12)
    drawn = [image for image, count in zip(images, times, strict=True) for _ in range(count)]
    expected = result_of(drawn, list("abc")).scores["bbox"]
    [aps] = result_of(images, list("abc")).matches["bbox"].class_aps(times[None])
    assert aps == pytest.approx([expected.get(f"AP-{x}", np.nan) for x in "abc"], nan_ok=True)


def test_a_mask_models_errors_are_judged_by_mask_iou():
    label = {"category_id": 0, "bbox": [0, 0, 20, 20], "bbox_mode": BoxMode.XYXY_ABS}
    record = {"image_id": 0, "file_name": "a.png", "height": 20, "width": 20}
    masks = torch.zeros(1, 20, 20, dtype=torch.bool)
    masks[0, :6] = True
    fields = {"scores": torch.tensor([0.9]), "pred_classes": torch.tensor([0]), "pred_masks": masks}
    instances = Instances((20, 20), pred_boxes=Boxes([[0, 0, 20, 20]]), **fields)

    def kinds(label):
        records = [record | {"annotations": [label]}]
        result = score_records(records, [instances], ["a"], ["bbox", "segm"])
        return list(result.scores), break_down_errors(result).kind.tolist()

    square = [[0, 0, 20, 0, 20, 20, 0, 20]]
    assert kinds(label | {"segmentation": square}) == (["bbox", "segm"], [Kind.LOOSE])
    assert kinds(label) == (["bbox"], [Kind.TRUE_POSITIVE])
