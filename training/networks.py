"""What all networks share (take a view of the frames, attend, encode), and the Q-network."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from attnpolicy.spec import FrameSpec

from .attention import CoarseMask, DoadMask, FicMask, FrontEnd, Shape, VadqnMask
from .foveation import Foveation
from .settings import PATCH, NetworkSettings, SightSettings

LONGEST_SUM = 2**12  # past this, ONNX Runtime's own normalisation drifts, so rows are summed first


def standardise_for_export(observations: Tensor, frames: FrameSpec) -> Tensor:  # -> [B, stack, channels * h, w]
    by_frame = observations.float().reshape(-1, frames.stack, frames.channels * frames.height, frames.width)
    if by_frame.shape[2] * frames.width <= LONGEST_SUM:
        return F.instance_norm(by_frame, eps=1.0)
    centred = by_frame - by_frame.mean(dim=3, keepdim=True).mean(dim=2, keepdim=True)
    return centred / ((centred * centred).mean(dim=3, keepdim=True).mean(dim=2, keepdim=True) + 1).sqrt()


class MotionPatches(nn.Module):
    """Turn a stack of bytes into what learns fastest: the changes between its frames, then the newest frame.

    Each frame is standardised first, which cancels changes of brightness and contrast. The rest is linear and
    loses nothing; it only keeps a large, still background from drowning the few pixels that move.
    """

    mix: Tensor

    def __init__(self, frames: FrameSpec, settings: SightSettings) -> None:
        super().__init__()
        planes, height, width = frames.observation_shape
        self.frames, self.shape = frames, (planes * PATCH**2, height // PATCH, width // PATCH)
        mix = settings.motion_gain * (torch.eye(frames.stack).roll(1, dims=1) - torch.eye(frames.stack))
        mix[-1, -1] = settings.still_gain if frames.stack > 1 else 1
        mix[-1, :-1] = 0
        self.register_buffer("mix", mix, persistent=False)

    def forward(self, observations: Tensor) -> Tensor:  # [B, planes, H, W] -> [B, planes * 16, H / 4, W / 4]
        planes, height, width = self.frames.observation_shape
        rows, columns = height // PATCH, width // PATCH
        if torch.compiler.is_exporting():  # ONNX has no complex numbers
            mixed = self.mix @ standardise_for_export(observations, self.frames).flatten(2)
            cut = mixed.reshape(-1, planes, rows, PATCH, columns, PATCH)
            return cut.permute(0, 1, 3, 5, 2, 4).reshape(-1, *self.shape)
        flat = observations.float().reshape(-1, self.frames.stack, self.frames.channels * height * width)
        mixed = self.mix @ F.layer_norm(flat, flat.shape[-1:], eps=1.0)
        # A patch's row of four floats moves four times faster as one 16-byte number.
        lines = mixed.view(torch.complex128).reshape(-1, planes, rows, PATCH, columns).permute(0, 2, 4, 1, 3)
        return lines.flatten(3).contiguous().view(torch.float32).permute(0, 3, 1, 2)  # channels last in memory


class Scaled(nn.Module):
    """The papers' view: pixels from 0 to 1."""

    def __init__(self, frames: FrameSpec) -> None:
        super().__init__()
        self.shape = frames.observation_shape

    def forward(self, observations: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            return observations.float() / 255
        if self.shape[0] > 3:  # oneDNN reads up to three planes as they lie, and more than that faster interleaved
            observations = observations.contiguous(memory_format=torch.channels_last)
        return observations.to(torch.float32, copy=True).mul_(1 / 255)


class NoisyLinear(nn.Linear):
    """Factorised Gaussian noise on the weights (Fortunato et al. 2018), drawn afresh for each row while training."""

    def __init__(self, inputs: int, outputs: int, sigma: float) -> None:
        super().__init__(inputs, outputs)
        self.first_sigma = sigma / inputs**0.5
        self.weight_sigma = nn.Parameter(torch.full_like(self.weight, self.first_sigma))
        self.bias_sigma = nn.Parameter(torch.full_like(self.bias, self.first_sigma))

    def forward(self, rows: Tensor) -> Tensor:
        plain = super().forward(rows)
        if not self.training:
            return plain
        before, after = (noise.sign() * noise.abs().sqrt() for noise in map(torch.randn_like, (rows, plain)))
        return plain + after * F.linear(rows * before, self.weight_sigma, self.bias_sigma)


@contextmanager
def noiseless(network: nn.Module) -> Iterator[None]:
    """Switch the noisy layers off for a while."""
    before = network.training
    network.eval()
    try:
        yield
    finally:
        network.train(before)


def _linear(inputs: int, outputs: int, noisy: float) -> nn.Linear:
    return NoisyLinear(inputs, outputs, noisy) if noisy else nn.Linear(inputs, outputs)


class Anywhere(nn.Module):
    """One more convolution, and each channel's maximum over the frame.

    What it learns about two things' places beside each other holds everywhere. A dense layer learns each place anew.
    """

    def __init__(self, grid: torch.Size, channels: int, hidden: int) -> None:
        super().__init__()
        self.find = nn.Conv2d(grid[0], channels, (min(3, grid[1]), min(3, grid[2])))
        self.places = (max(1, grid[1] - 2), max(1, grid[2] - 2))
        self.join = nn.Linear(channels, hidden, bias=False)
        self.join.weight.data.mul_(2)

    def forward(self, grid: Tensor) -> Tensor:
        sums: Tensor = self.join(F.max_pool2d(self.find(grid), self.places).reshape(-1, self.join.in_features).relu())
        return sums


class Encoder(nn.Module):
    """Convolutions and a dense layer. On pixels, with 32, 64 and 64 channels, it is the Nature CNN."""

    def __init__(self, view: Shape, settings: SightSettings, noisy: float) -> None:
        super().__init__()
        embedded, *widths = settings.channels
        self.pixels = settings.backbone == "nature"
        kernel, stride = (8, 4) if self.pixels else (1, 1)
        self.embed = nn.Conv2d(view[0], embedded, kernel, stride, bias=False)
        self.bias = nn.Parameter(torch.zeros(embedded, 1, 1))
        self.convolutions = nn.Sequential(nn.ReLU(True), nn.Conv2d(embedded, widths[0], 4, stride=2), nn.ReLU(True))
        for before, after in pairwise(widths):
            self.convolutions.extend([nn.Conv2d(before, after, 3), nn.ReLU(True)])
        self.shape = self.grid(torch.zeros(1, *view), None).shape[1:]
        norm = nn.Identity() if self.pixels else nn.LayerNorm(settings.hidden)
        self.dense = nn.Sequential(_linear(self.shape.numel(), settings.hidden, noisy), norm, nn.ReLU(True))
        self.anywhere = Anywhere(self.shape, settings.pooled, settings.hidden) if settings.pooled else None

    def grid(self, view: Tensor, attention: Tensor | None) -> Tensor:  # -> [B, *self.shape]
        if attention is None or self.pixels:
            seen = view if attention is None else view * attention
            embedded = F.conv2d(seen, self.embed.weight, self.bias.flatten(), self.embed.stride)
        else:  # the embedding is linear, so weighing its output equals weighing the patch, at a quarter of the cost
            embedded = self.embed(view) * attention + self.bias
        grid: Tensor = self.convolutions(embedded)
        return grid

    def flat(self, grid: Tensor) -> Tensor:  # channels last, as they lie in memory
        return grid.permute(0, 2, 3, 1).reshape(-1, self.shape.numel())

    def forward(self, grid: Tensor) -> Tensor:  # -> [B, hidden]
        return self.finish(self.dense[0](self.flat(grid)), grid)

    def finish(self, sums: Tensor, grid: Tensor) -> Tensor:
        """From the dense layer's weighted sums to its features."""
        features: Tensor = self.dense[2](self.dense[1](sums + self.anywhere(grid) if self.anywhere else sums))
        return features


class Head(nn.Module):
    """For each action, its value, or the logits of a distribution over `support`."""

    support: Tensor

    def __init__(self, settings: NetworkSettings, actions: int) -> None:
        super().__init__()
        self.dueling, self.atoms, self.rows = settings.dueling, settings.atoms, actions + settings.dueling
        self.out = _linear(settings.hidden, self.rows * self.atoms, settings.noisy)
        self.first_weight = 0.1 * settings.hidden**-0.5  # the largest: values start near 0
        nn.init.uniform_(self.out.weight, -self.first_weight, self.first_weight)
        nn.init.zeros_(self.out.bias)
        support = torch.linspace(-settings.value_limit, settings.value_limit, self.atoms)
        self.register_buffer("support", support, persistent=False)

    def forward(self, features: Tensor) -> Tensor:  # [B, hidden] -> [B, actions, atoms]
        out: Tensor = self.out(features).reshape(-1, self.rows, self.atoms)
        return out[:, :1] + out[:, 1:] - out[:, 1:].mean(dim=1, keepdim=True) if self.dueling else out

    def values(self, outputs: Tensor) -> Tensor:  # [..., atoms] -> [...]
        return (outputs if self.atoms == 1 else outputs.softmax(dim=-1) @ self.support[:, None]).squeeze(-1)


class Network(nn.Module):
    """What a policy file holds. For stacks, it gives values, the map or None, and any next state."""

    state_size = 0

    def __init__(self, frames: FrameSpec, settings: SightSettings, noisy: float = 0) -> None:
        super().__init__()
        self.frames = frames
        self.view = Scaled(frames) if settings.backbone == "nature" else MotionPatches(frames, settings)
        kinds: dict[str, Callable[[Shape, SightSettings], FrontEnd]] = {
            "mask": CoarseMask,
            "fic": FicMask,
            "doad": DoadMask,
            "vadqn": VadqnMask,
            "foveation": partial(Foveation, frames=frames),
        }
        kind = kinds.get(settings.front_end)
        self.front_end = kind(self.view.shape, settings) if kind else None
        self.encoder = Encoder(self.view.shape, settings, noisy)

    def attend(self, view: Tensor) -> Tensor | None:
        attention: Tensor | None = None if self.front_end is None else self.front_end(view)
        return attention

    def grid(self, view: Tensor) -> Tensor:
        """The last convolution's output for the attended view."""
        return self.encoder.grid(view, self.attend(view))

    def shown(self, attention: Tensor | None) -> Tensor | None:  # -> [B, h, w]
        """The newest frame's map."""
        return None if attention is None else attention[:, -self.frames.channels :].mean(dim=1)


class QNetwork(Network):
    def __init__(self, frames: FrameSpec, settings: NetworkSettings, actions: int) -> None:
        super().__init__(frames, settings, settings.noisy)
        self.head = Head(settings, actions)

    def outputs(self, grid: Tensor) -> Tensor:  # -> [B, actions, atoms]
        outputs: Tensor = self.head(self.encoder(grid))
        return outputs

    def forward(self, observations: Tensor, *, raw_share: float = 0) -> tuple[Tensor | None, ...]:
        """A random share of the rows goes unattended."""
        view = self.view(observations)
        attention = self.attend(view)
        if attention is not None and raw_share:
            attention = attention.masked_fill(torch.rand_like(attention[:, :1, :1, :1]) < raw_share, 1)
        return self.head.values(self.outputs(self.encoder.grid(view, attention))), self.shown(attention)
