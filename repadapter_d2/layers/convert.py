"""Rep-Adapter for any PyTorch model: `adapt` it, train it, then `merge` it back."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..utils.errors import UserError
from .block import RepAdapterConv2d

#: The linear maps of nn.Linear, nn.Conv2d and nn.MultiheadAttention, and the bias that each owns.
LINEAR_MAPS = {"weight": "bias", "in_proj_weight": "in_proj_bias"}
LINEAR_MAPS |= dict.fromkeys(("q_proj_weight", "k_proj_weight", "v_proj_weight"), "")


class TwoBranches(nn.Module):
    """A parametrization: diag(δ) pretrained + diag(ζ) tuned, for a weight or its bias."""

    pretrained: Tensor

    def __init__(self, pretrained: Tensor, delta: nn.Parameter, zeta: nn.Parameter) -> None:
        super().__init__()
        self.register_buffer("pretrained", pretrained.detach().clone())
        self.delta, self.zeta = delta, zeta

    def forward(self, tuned: Tensor) -> Tensor:
        rows = (-1, *[1] * (tuned.dim() - 1))
        delta, zeta = (factor.to(tuned.dtype).view(rows) for factor in (self.delta, self.zeta))
        return delta * self.pretrained + zeta * tuned


class AbsorbedNorm(nn.Identity):
    """Replaces a BN that moved into a Rep-Adapter block, and keeps the originals for `merge`."""

    def __init__(self, block: nn.Module, conv: nn.Module, norm: nn.Module) -> None:
        super().__init__()
        self.original = (block, conv, norm)  # In a tuple, so that they are not submodules.


def adapt(
    model: nn.Module,
    *,
    pairs: Iterable[tuple[str, str]] | None = None,
    skip: Iterable[str] | str = (),
    share: float = 0.5,
) -> nn.Module:
    """Give a model's layers a frozen and a tuned branch, in place, keeping its function.

    Each conv + BN becomes a `RepAdapterConv2d`. Linear layers, attention projections and other
    convolutions get per-row factors δ and ζ. Frozen and tied weights are left as they are. Build
    the optimizer afterwards.

    Args:
        pairs: names of (convolution, BN). By default they are found with `torch.fx`.
        skip: names of submodules to leave plain, such as a fresh head.
        share: the tuned branch's starting share, ζ / (δ + ζ).
    """
    modules = dict(model.named_modules())
    if any(isinstance(module, RepAdapterConv2d | TwoBranches) for module in modules.values()):
        raise UserError("This model is already adapted.")
    if any(isinstance(m, nn.Conv2d) and getattr(m, "norm", None) for m in modules.values()):
        raise UserError(
            "This model's convolutions hold their own norms, as Detectron2's do. Give its ResNet "
            "to repadapter_d2.adapt_resnet."
        )
    skip = [skip] if isinstance(skip, str) else list(skip)
    pairs = find_pairs(model) if pairs is None else list(pairs)
    if unknown := [name for name in [*skip, *(n for p in pairs for n in p)] if name not in modules]:
        raise UserError(f"The model has no submodule {unknown[0]!r}.")
    if unfit := [pair for pair in pairs if not is_pair(modules[pair[0]], modules[pair[1]])]:
        raise UserError(f"{unfit[0]} is not an nn.Conv2d and its affine nn.BatchNorm2d.")

    skipped = {child for name in skip for child in modules[name].modules()}
    owners = Counter(id(p) for m in modules.values() for p in m.parameters(recurse=False))

    def adaptable(module: nn.Module, name: str) -> bool:
        weight = dict(module.named_parameters(recurse=False)).get(name)
        trains = weight is not None and weight.requires_grad
        return trains and module not in skipped and owners[id(weight)] == 1

    for conv_name, norm_name in pairs:
        conv, norm = modules[conv_name], modules[norm_name]
        if adaptable(conv, "weight") and norm not in skipped:
            block = paired_block(conv, norm, share)
            swap(model, {conv: block, norm: AbsorbedNorm(block, conv, norm)})
            skipped.add(conv)
    for module in modules.values():
        if isinstance(module, nn.Linear | nn.Conv2d | nn.MultiheadAttention):
            for weight, bias in LINEAR_MAPS.items():
                if adaptable(module, weight):
                    names = [weight, bias] if adaptable(module, bias) else [weight]
                    add_factors(module, names, share)
    return model


@torch.no_grad()
def merge(model: nn.Module) -> nn.Module:
    """Fold the branches together, in place, into the original class's own layers and keys.

    The result equals the adapted model in evaluation mode. Each merged BN only adds a bias.
    """
    for module in list(model.modules()):
        if isinstance(module, AbsorbedNorm):
            block, conv, norm = module.original
            restore_pair(block, conv, norm)
            swap(model, {block: conv, module: norm})
        elif parametrize.is_parametrized(module):
            remove_factors(module)
    return model


def swap(model: nn.Module, replacements: dict[nn.Module, nn.Module]) -> None:
    """Replace submodules under every name that they have."""
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module in replacements:
            model.set_submodule(name, replacements[module])


def find_pairs(model: nn.Module) -> list[tuple[str, str]]:
    """Find each convolution whose output goes to one BN and nowhere else, both used once."""
    modules = dict(model.named_modules())
    if not any(isinstance(module, nn.BatchNorm2d) for module in modules.values()):
        return []
    try:
        graph = torch.fx.Tracer().trace(model)
    except Exception as error:  # Tracing runs the model's own code, which may raise anything.
        raise UserError(
            f"torch.fx cannot trace this model ({error}). Name its layers instead: "
            'adapt(model, pairs=[("conv1", "bn1"), ...]).'
        ) from error
    calls: list[Any] = [node for node in graph.nodes if node.op == "call_module"]
    uses = Counter(node.target for node in calls)
    once = [node for node in calls if uses[node.target] == 1]
    links = [(a.target, b.target) for a in once for b in a.users if len(a.users) == 1 and b in once]
    return [(conv, norm) for conv, norm in links if is_pair(modules[conv], modules[norm])]


def is_pair(conv: Any, norm: Any) -> bool:
    """Return whether the layers are a plain convolution and a BN that a block can replace."""
    # Exact types: a subclass may add padding or an activation that the block would drop.
    plain = type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d
    fits = plain and conv.out_channels == norm.num_features
    return fits and norm.affine and norm.track_running_stats


@torch.no_grad()
def paired_block(conv: Any, norm: Any, share: float) -> nn.Module:
    """Return the Rep-Adapter block for a conv + BN. The conv's bias moves into the BN."""
    if conv.bias is not None:  # Before a BN, a bias only moves the mean.
        norm.running_mean -= conv.bias
        conv.bias.zero_()
    return RepAdapterConv2d(conv, norm, share=share).train(norm.training)


def restore_pair(block: Any, conv: Any, norm: Any) -> None:
    """Write a block's merged weights back into its original convolution and BN."""
    state = block.merged_state()
    for module in (conv, norm):
        module.to(block.weight).train(block.training)
    conv.weight.copy_(state.pop("weight"))
    for name, value in state.items():
        getattr(norm, name.removeprefix("norm.")).copy_(value)


def add_factors(module: nn.Module, names: list[str], share: float) -> None:
    """Parametrize the named tensors as `TwoBranches`, with one δ and ζ for all of them."""
    weight = getattr(module, names[0])
    delta, zeta = (nn.Parameter(weight.new_full([len(weight)], v)) for v in (1 - share, share))
    for name in names:
        branches = TwoBranches(getattr(module, name), delta, zeta)
        parametrize.register_parametrization(module, name, branches)


def remove_factors(module: Any) -> None:
    """Replace each `TwoBranches` parametrization of the module with its merged tensor."""
    ours = {n: p for n, p in module.parametrizations.items() if isinstance(p[0], TwoBranches)}
    if ours:
        # Deep copies share their parametrized class, and removal edits it, so take a private one.
        shared = type(module)
        module.__class__ = type(shared.__name__, shared.__bases__, dict(vars(shared)))
    for name, steps in ours.items():
        steps.original.copy_(steps[0](steps.original.double()))
        parametrize.remove_parametrizations(module, name, leave_parametrized=False)
