"""A trained `QNetwork`, rearranged for ONNX Runtime. `quick` then computes the same function in half the time."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .attention import CoarseMask
from .networks import MotionPatches, Network, QNetwork, standardise_for_export
from .settings import PATCH
from .student import Student


def exportable(network: Network) -> nn.Module:
    """The fastest form of a network that gives its values, and then its map and next state if it has them."""
    if (
        isinstance(network, QNetwork)
        and (network.head.dueling, network.head.atoms) == (True, 1)
        and isinstance(network.view, MotionPatches)
        and isinstance(network.front_end, CoarseMask | None)
    ):
        return Folded(network, network.view, network.front_end)
    return Plain(network)


class Plain(nn.Module):
    """The network as it is."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(output for output in self.network(*inputs) if output is not None)


class Folded(nn.Module):
    """Frame differences, patches and both layers that read them become one strided convolution, with no transposes."""

    def __init__(self, network: QNetwork, view: MotionPatches, mask: CoarseMask | None) -> None:
        super().__init__()
        frames, encoder = network.frames, network.encoder
        self.frames, self.encoder, self.floor = frames, encoder, mask.floor if mask else None
        self.steadier = network.steadier if isinstance(network, Student) else None
        readers = [encoder.embed, *([mask.detect] if mask else [])]
        self.widths = [reader.out_channels for reader in readers]
        with torch.no_grad():
            by_frame = torch.cat([reader.weight for reader in readers]).reshape(sum(self.widths), frames.stack, -1)
            self.first = nn.Parameter((view.mix.T @ by_frame).reshape(len(by_frame), -1, PATCH, PATCH))
            biases = [torch.zeros(r.out_channels) if r.bias is None else r.bias for r in readers]
            self.first_bias, self.bias = nn.Parameter(torch.cat(biases)), encoder.bias
            if mask:  # a convolution with one output is padded to eight, so weigh each channel alone and then add up
                self.weigh, self.weigh_bias = nn.Parameter(mask.weigh.weight.transpose(0, 1).clone()), mask.weigh.bias
                self.add_up = nn.Parameter(torch.ones(1, self.widths[1], 1, 1))
            weight, self.dense_bias, *_ = encoder.dense[0].parameters()
            channels = encoder.shape[0]
            self.dense = nn.Parameter(weight.reshape(len(weight), -1, channels).mT.flatten(1))  # channels first
            out = network.head.out
            self.head, self.head_bias = (nn.Parameter(p[:1] + p[1:] - p[1:].mean(0)) for p in (out.weight, out.bias))

    def forward(self, observation: Tensor) -> tuple[Tensor | None, ...]:  # -> values, and the map if there is one
        return self.steadier.around(self._decide, observation) if self.steadier else self._decide(observation)

    def _decide(self, observation: Tensor) -> tuple[Tensor, ...]:
        standard = standardise_for_export(observation, self.frames).reshape(-1, *self.frames.observation_shape)
        embedded, maps = F.conv2d(standard, self.first, self.first_bias, stride=PATCH), []
        if self.floor is not None:
            embedded, detected = embedded.split(self.widths, dim=1)
            weighed = F.conv2d(detected.relu(), self.weigh, padding=1, groups=self.widths[1])
            attention = self.floor + (1 - self.floor) * F.conv2d(weighed, self.add_up, self.weigh_bias).sigmoid()
            embedded, maps = embedded * attention, [attention.squeeze(1)]
        grid = self.encoder.convolutions(embedded + self.bias)
        features = self.encoder.finish(
            F.linear(grid.reshape(-1, self.dense.shape[1]), self.dense, self.dense_bias), grid
        )
        return F.linear(features, self.head, self.head_bias), *maps
