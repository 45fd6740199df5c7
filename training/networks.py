"""The Q-network: standardise, take differences, attend, encode, and value each action."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from attnpolicy.spec import FrameSpec

from .attention import CoarseMask
from .recipes import PATCH, NetworkSettings

STILL_GAIN = 0.3  # the newest frame's weight, beside the differences' `motion_gain`


class MotionPatches(nn.Module):
    """Turn a stack of bytes into what learns fastest: the changes between its frames, then the newest frame.

    Each frame is standardised first, which cancels changes of brightness and contrast. The rest is linear and
    loses nothing; it only keeps a large, still background from drowning the few pixels that move.
    """

    mix: Tensor

    def __init__(self, frames: FrameSpec, motion_gain: float) -> None:
        super().__init__()
        self.frames = frames
        mix = motion_gain * (torch.eye(frames.stack).roll(1, dims=1) - torch.eye(frames.stack))
        mix[-1, -1] = STILL_GAIN if frames.stack > 1 else 1
        mix[-1, :-1] = 0
        self.register_buffer("mix", mix, persistent=False)

    def forward(self, observations: Tensor) -> Tensor:  # [B, planes, H, W] -> [B, planes * 16, H / 4, W / 4]
        planes, height, width = self.frames.observation_shape
        rows, columns = height // PATCH, width // PATCH
        flat = observations.float().reshape(-1, self.frames.stack, self.frames.channels * height * width)
        mixed = self.mix @ F.layer_norm(flat, flat.shape[-1:], eps=1.0)
        # A patch's row of four floats moves four times faster as one 16-byte number.
        lines = mixed.view(torch.complex128).reshape(-1, planes, rows, PATCH, columns).permute(0, 2, 4, 1, 3)
        return lines.flatten(3).contiguous().view(torch.float32).permute(0, 3, 1, 2)  # channels last in memory


class Encoder(nn.Module):
    """Embed each attended patch, then convolve."""

    def __init__(self, patch_values: int, rows: int, columns: int, settings: NetworkSettings) -> None:
        super().__init__()
        embedded, *widths = settings.channels
        self.embed = nn.Conv2d(patch_values, embedded, 1, bias=False)
        self.bias = nn.Parameter(torch.zeros(embedded, 1, 1))
        self.convolutions = nn.Sequential(nn.ReLU(True), nn.Conv2d(embedded, widths[0], 4, stride=2), nn.ReLU(True))
        for before, after in pairwise(widths):
            self.convolutions.extend([nn.Conv2d(before, after, 3), nn.ReLU(True)])
        features = self.convolutions(torch.zeros(1, embedded, rows, columns)).numel()
        self.dense = nn.Sequential(nn.Linear(features, settings.hidden), nn.LayerNorm(settings.hidden), nn.ReLU(True))

    def forward(self, patches: Tensor, attention: Tensor | None) -> Tensor:  # -> [B, hidden]
        # The embedding is linear, so weighing its output equals weighing the pixels, at a quarter of the cost.
        embedded = self.embed(patches)
        grid = self.convolutions((embedded if attention is None else embedded * attention) + self.bias)
        features: Tensor = self.dense(grid.permute(0, 2, 3, 1).flatten(1))
        return features


class DuelingHead(nn.Module):
    """A state's value plus each action's advantage over the mean."""

    def __init__(self, hidden: int, actions: int) -> None:
        super().__init__()
        self.out = nn.Linear(hidden, 1 + actions)
        nn.init.uniform_(self.out.weight, -0.1 * hidden**-0.5, 0.1 * hidden**-0.5)
        nn.init.zeros_(self.out.bias)

    def forward(self, features: Tensor) -> Tensor:  # [B, hidden] -> [B, actions]
        out: Tensor = self.out(features)
        return out[:, :1] + out[:, 1:] - out[:, 1:].mean(dim=1, keepdim=True)


class QNetwork(nn.Module):
    """What a policy file holds."""

    def __init__(self, frames: FrameSpec, settings: NetworkSettings, actions: int) -> None:
        super().__init__()
        patch_values = frames.observation_shape[0] * PATCH**2
        self.patches = MotionPatches(frames, settings.motion_gain)
        self.front_end = CoarseMask(patch_values, settings.mask_floor) if settings.front_end == "mask" else None
        self.encoder = Encoder(patch_values, frames.height // PATCH, frames.width // PATCH, settings)
        self.head = DuelingHead(settings.hidden, actions)

    def from_patches(self, patches: Tensor) -> tuple[Tensor, Tensor | None]:
        """The learned part alone, so that two networks can share one input."""
        attention = None if self.front_end is None else self.front_end(patches)
        return self.head(self.encoder(patches, attention)), None if attention is None else attention.squeeze(1)

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor | None]:  # -> values [B, A], map [B, h, w]
        return self.from_patches(self.patches(observations))
