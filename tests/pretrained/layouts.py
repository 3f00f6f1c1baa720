"""The published layouts, written out from a state dict in timm's names."""

import argparse
import json
import pickle
import sys
from types import ModuleType
from unittest import mock

import numpy as np
import safetensors.torch
import torch


def under(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def decoy(state):
    """Another network of the same shapes. Only its stem differs, which keeps the files small."""
    return state | {"conv1.weight": -state["conv1.weight"]}


def arrays(state):
    return {name: tensor.numpy() for name, tensor in state.items()}


def conv_bn_pairs(state):
    """For each layer: its names in timm, and its (stage from 0, block, position from 0)."""
    yield "conv1", "bn1", None
    for stage in range(4):
        for block in range(6):
            base = f"layer{stage + 1}.{block}"
            pairs = [(f"{base}.conv{j + 1}", f"{base}.bn{j + 1}", j) for j in range(3)]
            pairs.append((f"{base}.downsample.0", f"{base}.downsample.1", None))
            for conv, bn, position in pairs:
                if f"{conv}.weight" in state:
                    yield conv, bn, (stage, block, position)


def renamed(state, names, bn_tensors=("weight", "bias", "running_mean", "running_var")):
    """`names(place)` gives a layer's kernel key and the start of its BatchNorm's keys."""
    result = {}
    for conv, bn, place in conv_bn_pairs(state):
        kernel, norm = names(place)
        result[kernel] = state[f"{conv}.weight"]
        for old, new in zip(("weight", "bias", "running_mean", "running_var"), bn_tensors):  # noqa: B905
            result[norm + new] = state[f"{bn}.{old}"]
    return result


def detectron2_names(place):
    layer = "stem.conv1"
    if place:
        stage, block, j = place
        layer = f"res{stage + 2}.{block}." + ("shortcut" if j is None else f"conv{j + 1}")
    return f"{layer}.weight", f"{layer}.norm."


def transformers_names(place):
    layer = "resnet.embedder.embedder"
    if place:
        stage, block, j = place
        layer = f"resnet.encoder.stages.{stage}.layers.{block}."
        layer += "shortcut" if j is None else f"layer.{j}"
    return f"{layer}.convolution.weight", f"{layer}.normalization."


def caffe2_names(place):
    if not place:
        return "conv1_w", "res_conv1_bn_"
    stage, block, j = place
    layer = f"res{stage + 2}_{block}_branch" + ("1" if j is None else f"2{'abc'[j]}")
    return f"{layer}_w", f"{layer}_bn_"


def for_msra_input(state):
    """The same function of the picture, given BGR values that are not divided by the std."""
    std = torch.tensor([58.395, 57.12, 57.375]).view(1, 3, 1, 1)
    return state | {"conv1.weight": (state["conv1.weight"] / std).flip(1)}


def with_folded_statistics(state):
    state = dict(state)
    for _, bn, _ in conv_bn_pairs(state):
        slope = state[f"{bn}.weight"].double() / (state[f"{bn}.running_var"].double() + 1e-5).sqrt()
        state[f"{bn}.bias"] = (state[f"{bn}.bias"] - slope * state[f"{bn}.running_mean"]).float()
        state[f"{bn}.weight"] = slope.float()
    return state


def save_with_foreign_object(content, path, holder, module_name, **options):
    """Save with an object whose class cannot be imported when the file is read."""
    foreign = type("Foreign", (), {"__module__": module_name})
    module = ModuleType(module_name)
    module.Foreign = foreign
    holder["foreign"] = foreign()
    holder["foreign"].history = np.arange(3.0)
    with mock.patch.dict(sys.modules, {module_name: module}):
        torch.save(content, path, **options)


def dump(content, path, protocol=2):
    path.write_bytes(pickle.dumps(content, protocol))


def write_transformers(state, path):
    safetensors.torch.save_file(renamed(state, transformers_names), path)
    path.with_name("config.json").write_text(json.dumps({"model_type": "resnet"}))


def write_moco(state, path):
    both = under("module.encoder_k.", decoy(state)) | under("module.encoder_q.", state)
    torch.save({"epoch": 200, "state_dict": both | {"module.queue": torch.ones(4, 8)}}, path)


def write_swav(state, path):
    head = {"projection_head.1.running_var": torch.ones(4), "prototypes.weight": torch.ones(4, 4)}
    torch.save(under("module.", state | head), path)


def write_vissl(state, path):
    model = {"trunk": under("_feature_blocks.", state), "heads": {"0.weight": torch.ones(2, 2)}}
    loss = under("moco_encoder.backbone._feature_blocks.", decoy(state))
    classy = {"base_model": {"model": model}, "loss": loss}
    content = {"loss": loss, "phase_idx": np.int64(799), "classy_state_dict": classy}
    save_with_foreign_object(content, path, classy, "vissl")


def write_mmselfsup_1(state, path):
    content = {"state_dict": under("encoder_k.module.0.", decoy(state)) | under("backbone.", state)}
    save_with_foreign_object(
        content, path, content, "mmengine", _use_new_zipfile_serialization=False
    )


def write_mmselfsup_0(state, path):
    three = under("target_net.0.", decoy(state)) | under("online_net.0.", state)
    torch.save({"state_dict": three | under("backbone.", state)}, path)


def write_dino(state, path):
    networks = {"student": decoy(state), "teacher": state}
    content = {role: under("module.backbone.", each) for role, each in networks.items()}
    torch.save(content | {"args": argparse.Namespace(arch="resnet50")}, path)


def write_converted(state, path):
    model = arrays(renamed(state, detectron2_names) | {"stem.fc.weight": torch.ones(2, 2)})
    dump({"model": model, "__author__": "torchvision", "matching_heuristics": True}, path, 5)


def write_msra(state, path):
    tensors = ("gamma", "beta", "running_mean", "running_var")
    blobs = renamed(for_msra_input(state), caffe2_names, tensors)
    dump(arrays(blobs | {"conv1_b": torch.zeros(64), "fc1000_w": torch.ones(2, 2)}), path, 4)


def write_msra_folded(state, path):
    blobs = renamed(with_folded_statistics(for_msra_input(state)), caffe2_names, ("s", "b"))
    solver = {"conv1_w_momentum": torch.ones(2), "res2_0_branch2a_w_momentum": torch.ones(2)}
    dump({"blobs": arrays(blobs | solver)}, path, 4)


def write_fpn_detector(state, path):
    trunk = under("backbone.bottom_up.", renamed(for_msra_input(state), detectron2_names))
    head = {"roi_heads.box_head.conv1.weight": torch.ones(2, 2, 3, 3)}
    dump({"model": arrays(trunk | head), "__author__": "Detectron2 Model Zoo"}, path, 4)


def write_c4_detector(state, path):
    trunk = renamed(for_msra_input(state), detectron2_names)
    place = {name: "roi_heads." if name.startswith("res5") else "backbone." for name in trunk}
    torch.save({"model": {place[name] + name: trunk[name] for name in trunk}}, path)
    path.with_name("config.yaml").write_text("MODEL: {MASK_ON: true}")


# Each layout's writer, and the convention that its network was trained with.
LAYOUTS = {
    "torchvision": (torch.save, "torchvision"),
    "timm": (safetensors.torch.save_file, "torchvision"),
    "transformers": (write_transformers, "torchvision"),
    "moco": (write_moco, "torchvision"),
    "swav": (write_swav, "swav"),
    "vissl": (write_vissl, "torchvision"),
    "mmselfsup_1": (write_mmselfsup_1, "torchvision"),
    "mmselfsup_0": (write_mmselfsup_0, "torchvision"),
    "dino": (write_dino, "torchvision"),
    "converted": (write_converted, "torchvision"),
    "msra": (write_msra, "msra"),
    "msra_folded": (write_msra_folded, "msra"),
    "fpn_detector": (write_fpn_detector, "msra"),
    "c4_detector": (write_c4_detector, "msra"),
}
