"""Equation 4 from its definition, using none of the package's code."""

import torch
import torch.nn.functional as F
from torch import nn

from repadapter_d2.layers import RepAdapterConv2d

from ..support import randomise_norms


def trained_block(conv, **options):
    """A float64 block whose branches have drifted apart."""
    block = RepAdapterConv2d(conv.double(), nn.BatchNorm2d(conv.out_channels), **options)
    with torch.no_grad():
        block.tuned.weight.add_(0.3 * torch.randn_like(block.weight))
    return randomise_norms(block)


def equation_4(block, inputs, batch_statistics):
    """The outputs for inputs that share their statistics, and each branch's mean and variance."""
    outputs, moments = [0] * len(inputs), []
    for branch in (block, block.tuned):
        geometry = (block.stride, block.padding, block.dilation, block.groups)
        maps = [F.conv2d(x, branch.weight, None, *geometry) for x in inputs]
        pixels = torch.cat([z.transpose(0, 1).flatten(1) for z in maps], dim=1)
        moments.append((pixels.mean(1).detach(), pixels.var(1).detach()))
        norm = branch.norm
        mean, var = norm.running_mean.clone(), norm.running_var.clone()
        if batch_statistics:
            mean, var = pixels.mean(1), pixels.var(1, correction=0)
        mean, var, gamma, beta = (v[:, None, None] for v in (mean, var, norm.weight, norm.bias))
        for i, z in enumerate(maps):
            outputs[i] = outputs[i] + (z - mean) / (var + 1e-5).sqrt() * gamma + beta
    return outputs, moments


def trainable(block):
    return [parameter for parameter in block.parameters() if parameter.requires_grad]
