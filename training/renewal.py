"""Keeping a network able to learn: awakening its dormant units, and resetting its last layers.

Both write in place, and return each changed tensor with a mask of the changed entries.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import pairwise, zip_longest
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .attention import Layer
from .foresight import Foresight
from .networks import NoisyLinear, QNetwork, noiseless

Redrawn = list[tuple[Tensor, Tensor]]

DORMANT = 0.1  # the threshold behind the logged shares


class Units(NamedTuple):
    """One layer's units."""

    layer: Layer
    reader: Layer | None  # None for the mask's output
    in_mask: bool
    scores: Tensor


def dormancy_scores(activations: Tensor, units: int) -> Tensor:  # [B, units, h, w] or [B, cells * units] -> [units]
    """Each unit's mean absolute activation over its layer's mean (Sokar et al. 2023). A silent layer scores 0."""
    means = activations.movedim(1, -1).reshape(-1, units).abs().mean(dim=0)
    return means / (means.mean() + 1e-9)


def _unit_axis(layer: Layer) -> int:
    return int(isinstance(layer, nn.ConvTranspose2d))


@torch.no_grad()
def _survey(network: QNetwork, stacks: Tensor) -> Iterator[Units]:
    mask = network.front_end.chain() if network.front_end else []
    parts = network.encoder.embed, network.encoder.convolutions, network.encoder.dense, network.head
    trunk = [layer for part in parts for layer in part.modules() if isinstance(layer, Layer)]
    read: dict[nn.Module | None, Tensor | None] = {}  # a layer's activations are what the next one is given
    with ExitStack() as hooks, noiseless(network):
        for layer in mask + trunk:
            hooks.enter_context(layer.register_forward_pre_hook(lambda reader, given: read.update({reader: given[0]})))
        view = network.view(stacks)
        read[None] = network.attend(view)
        network.outputs(network.encoder.grid(view, read[None]))
    for layer, reader in [*zip_longest(mask, mask[1:]), *pairwise(trunk)]:
        activations = read[reader]
        assert activations is not None
        yield Units(layer, reader, layer in mask, dormancy_scores(activations, layer.weight.shape[_unit_axis(layer)]))


def dormant_shares(network: QNetwork, stacks: Tensor) -> dict[str, float]:
    """The share of dormant units in the whole network and, if it has any, among the mask's."""
    layers = list(_survey(network, stacks))
    groups = {"all": layers, "mask": [units for units in layers if units.in_mask]}
    scores = {name: torch.cat([units.scores for units in group]) for name, group in groups.items() if group}
    return {name: float((found <= DORMANT).float().mean()) for name, found in scores.items()}


def _write(weights: Tensor, new: Tensor | float, chosen: Tensor, axis: int = 0) -> tuple[Tensor, Tensor]:
    """Replace the chosen units' slices. After a convolution, a dense layer meets each unit once in every cell."""
    shape = [-1 if at == axis else 1 for at in range(weights.ndim)]
    where = chosen.repeat(weights.shape[axis] // len(chosen)).reshape(shape)
    weights.copy_(torch.where(where, new, weights))
    return weights, where


def _redraw(network: QNetwork, layer: Layer, chosen: Tensor | None = None) -> Redrawn:
    """Give units Xavier's uniform weights, or the head its small first ones, and no bias. None chooses all."""
    axis = _unit_axis(layer)
    chosen = layer.weight.new_ones(layer.weight.shape[axis], dtype=torch.bool) if chosen is None else chosen
    bias = network.encoder.bias if layer.bias is None else layer.bias  # the embedding's is added after the map
    drawn, small = torch.empty_like(layer.weight), network.head.first_weight
    drawn = drawn.uniform_(-small, small) if layer is network.head.out else nn.init.xavier_uniform_(drawn)
    redrawn = [_write(layer.weight, drawn, chosen, axis), _write(bias, 0.0, chosen)]
    if layer is network.encoder.dense[0] and isinstance(norm := network.encoder.dense[1], nn.LayerNorm):
        redrawn += [_write(norm.weight, 1.0, chosen), _write(norm.bias, 0.0, chosen)]
    if isinstance(layer, NoisyLinear):
        redrawn += [_write(sigma, layer.first_sigma, chosen) for sigma in (layer.weight_sigma, layer.bias_sigma)]
    return redrawn


@torch.no_grad()
def awaken(network: QNetwork, stacks: Tensor, threshold: float) -> Redrawn:
    """Redraw what leads into each dormant unit, and zero what leads out, so that the values barely move."""
    layers = [(units, units.scores <= threshold) for units in _survey(network, stacks)]
    redrawn = [change for units, dormant in layers for change in _redraw(network, units.layer, dormant)]
    for (_, reader, _, _), dormant in layers:
        if reader is not None:
            outgoing = [reader.weight, *([reader.weight_sigma] if isinstance(reader, NoisyLinear) else [])]
            if reader is network.encoder.dense[0] and network.encoder.anywhere:
                outgoing.append(network.encoder.anywhere.find.weight)
            redrawn += [_write(weights, 0.0, dormant, 1 - _unit_axis(reader)) for weights in outgoing]
    return redrawn


@torch.no_grad()
def reset(network: QNetwork, foresight: Foresight | None, parts: Sequence[str]) -> Redrawn:
    """Redraw the last layer of each part named (Nikishin et al. 2022), or all of the mask's."""
    layers: dict[str, list[nn.Module]] = {
        "mask": list(network.front_end.modules()) if network.front_end else [],
        "encoder": [network.encoder.convolutions[-2]],
        "transition": [foresight.last] if foresight else [],
        "head": [network.head.out],
    }
    chosen = [layer for part in parts for layer in layers[part] if isinstance(layer, Layer)]
    return [change for layer in chosen for change in _redraw(network, layer)]
