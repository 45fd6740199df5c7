"""Front-ends: a view of the frames in, a map in [0, 1] out. The network sees view times map.

A view is [B, channels, h, w]: pixels on the `nature` backbone, and patches of 4 by 4 on the `patches` one.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .settings import PATCH, SightSettings

Layer = nn.Conv2d | nn.ConvTranspose2d | nn.Linear
Shape = tuple[int, int, int]

TOKENS_A_SIDE = 8  # self-attention pools to about this grid
AMPLITUDE_FLOOR = 0.03  # below it, a frequency's phase is mostly rounding error


class FrontEnd(nn.Module):
    """Gives [B, 1, h, w], or one map for each channel of a view of pixels."""

    def chain(self) -> list[Layer]:
        """The layers whose units can fall dormant, each read by the next."""
        return [layer for layer in self.modules() if isinstance(layer, Layer)]


class CoarseMask(FrontEnd):
    """A learned weight for each patch. It never falls below `floor`, so nothing is hidden for good."""

    def __init__(self, view: Shape, settings: SightSettings) -> None:
        super().__init__()
        self.floor, self.cell = settings.mask_floor, PATCH if settings.backbone == "nature" else 1
        self.detect = nn.Conv2d(view[0], settings.mask_width, self.cell, stride=self.cell)
        self.weigh = nn.Conv2d(settings.mask_width, 1, 3, padding=1)
        # Start low on quiet patches and high on busy ones. From a flat start the map stays flat, because the
        # encoder learns to make up for any level sooner than the mask learns to tell patches apart.
        with torch.no_grad():
            self.weigh.weight.fill_(0.05)[:, :, 1, 1] = 1.0
            for bias, value in ((self.detect.bias, 0.0), (self.weigh.bias, -2.0)):
                assert bias is not None
                bias.fill_(value)

    def forward(self, view: Tensor) -> Tensor:
        logits: Tensor = self.weigh(self.detect(view).relu())
        weights = self.floor + (1 - self.floor) * logits.sigmoid()
        return weights if self.cell == 1 else F.interpolate(weights, scale_factor=self.cell)


class Shift(nn.Module):
    """Move four groups of channels one cell right, left, down and up. Zeros fill in."""

    kernel: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        taps = torch.tensor([3, 5, 1, 7])[torch.arange(channels) * 4 // channels]  # of a 3 by 3 kernel
        self.register_buffer("kernel", F.one_hot(taps, 9).float().reshape(-1, 1, 3, 3), persistent=False)

    def forward(self, grid: Tensor) -> Tensor:
        return F.conv2d(grid, self.kernel, padding=1, groups=len(self.kernel))


class _Stack(FrontEnd):
    """Layers in a row, and then a squash to [0, 1]."""

    def __init__(self, *layers: nn.Module, squash: str) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)
        if squash == "relu_sigmoid":
            self.layers.append(nn.ReLU())
        self.layers.append(nn.Hardtanh(0, 1) if squash == "relu" else nn.Sigmoid())
        bias = self.chain()[-1].bias
        assert bias is not None
        nn.init.constant_(bias, 0.5)  # under a ReLU, half of all seeds would otherwise start with no gradient

    def forward(self, view: Tensor) -> Tensor:
        attention: Tensor = self.layers(view)
        return attention


class FicMask(_Stack):
    """FIC's encoder and decoder. Without the shift, and squashed by a ReLU, it is the paper's naive mask."""

    def __init__(self, view: Shape, settings: SightSettings) -> None:
        channels, rows, columns = view
        width, pixels = settings.mask_width, settings.backbone == "nature"
        odd = (0, 0) if pixels else (rows % 2, columns % 2)
        super().__init__(
            nn.Conv2d(channels, width, 4, 2, 1) if pixels else nn.Conv2d(channels, width, 1),
            nn.ReLU(True),
            nn.Conv2d(width, width, 4, 2, 1),
            nn.ReLU(True),
            Shift(width) if settings.shift else nn.Identity(),
            nn.ConvTranspose2d(width, width, 4, 2, 1, odd),
            nn.ReLU(True),
            nn.ConvTranspose2d(width, 1, 4, 2, 1) if pixels else nn.Conv2d(width, 1, 1),
            squash=settings.squash or "sigmoid",
        )


class DoadMask(_Stack):
    """DOAD's four convolutions at full size. A ReLU comes before the sigmoid, so no weight falls below a half."""

    def __init__(self, view: Shape, settings: SightSettings) -> None:
        channels, width, pixels = view[0], settings.mask_width, settings.backbone == "nature"
        super().__init__(
            nn.Conv2d(channels, width, 3, padding=1) if pixels else nn.Conv2d(channels, width, 1),
            nn.ReLU(True),
            nn.Conv2d(width, 2 * width, 3, padding=1),
            nn.ReLU(True),
            nn.Conv2d(2 * width, width, 3, padding=1),
            nn.ReLU(True),
            nn.Conv2d(width, channels, 3, padding=1) if pixels else nn.Conv2d(width, 1, 1),
            squash=settings.squash or "relu_sigmoid",
        )


class GaussianFilter(nn.Module):
    """A 5 by 5 blur whose mean and variance are learned. Its weights add up to 1, also at the edges."""

    def __init__(self) -> None:
        super().__init__()
        self.mean, self.log_variance = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.full((1,), math.log(0.5)))

    def _band(self, size: int) -> Tensor:
        places = torch.arange(size, device=self.mean.device)
        offsets = places - places[:, None]
        logits = -((offsets - self.mean) ** 2) / (2 * self.log_variance.exp())
        return logits.masked_fill(offsets.abs() > 2, -math.inf).softmax(dim=1)

    def forward(self, pictures: Tensor) -> Tensor:  # [..., h, w]
        return self._band(pictures.shape[-2]) @ pictures @ self._band(pictures.shape[-1]).T


class _Axis(nn.Module):
    """Along one axis, as constant matrices: the Fourier transform, and the mean of three neighbouring frequencies."""

    cos: Tensor
    sin: Tensor
    pool: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        places = torch.arange(size, dtype=torch.float64)
        angles, near = 2 * math.pi * places.outer(places) / size, (places - places[:, None] + 1) % size < 3
        for name, matrix in (("cos", angles.cos()), ("sin", -angles.sin()), ("pool", near / near.sum(0))):
            self.register_buffer(name, matrix.float(), persistent=False)


class SpectralResidual(nn.Module):
    """What is unusual in a picture, scaled so that its peak is 1. ONNX Runtime has no Fourier transform on CUDA."""

    def __init__(self, rows: int, columns: int, white: float = 1) -> None:
        super().__init__()
        self.down, self.across, self.floor = _Axis(rows), _Axis(columns), white * AMPLITUDE_FLOOR

    def _columns(self, real: Tensor, imaginary: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = self.down.cos, self.down.sin
        return cos @ real - sin @ imaginary, cos @ imaginary + sin @ real

    def forward(self, pictures: Tensor) -> Tensor:  # [..., h, w]
        cos, sin = self.across.cos, self.across.sin
        real, imaginary = self._columns(pictures @ cos, pictures @ sin)
        amplitude = (real * real + imaginary * imaginary + self.floor**2).sqrt()
        level = (1 + amplitude).log()
        gain = (level - self.down.pool @ level @ self.across.pool).exp() / amplitude
        real, imaginary = self._columns(real * gain, -imaginary * gain)  # the conjugate transforms back
        back = (real @ cos - imaginary @ sin).abs()  # a real picture comes back real
        return back / (back.amax(dim=(-2, -1), keepdim=True) + 1e-6)


def stretch(before: int, after: int) -> Tensor:  # [before, after]
    """Bilinear resizing along one axis, as a matrix."""
    return F.interpolate(torch.eye(before)[None], after, mode="linear")[0]


class SelfAttention(nn.Module):
    """sigmoid(softmax(K Qᵀ) V) among the cells of a coarse grid, stretched back over the view."""

    down: Tensor
    across: Tensor

    def __init__(self, view: Shape, width: int, maps: int) -> None:
        super().__init__()
        self.widths = [width, width, maps]
        self.cell = (max(1, view[1] // TOKENS_A_SIDE), max(1, view[2] // TOKENS_A_SIDE))
        self.project = nn.Conv2d(view[0], sum(self.widths), 1)
        for name, side, cell in zip(("down", "across"), view[1:], self.cell, strict=True):
            self.register_buffer(name, stretch(-(-side // cell), side), persistent=False)

    def forward(self, view: Tensor) -> Tensor:
        rows, columns = len(self.down), len(self.across)
        cells = self.project(F.avg_pool2d(view, self.cell, ceil_mode=True))
        key, query, value = cells.reshape(-1, sum(self.widths), rows * columns).split(self.widths, dim=1)
        mixed = value @ (key.mT @ query).softmax(dim=2).mT
        grid: Tensor = mixed.reshape(-1, self.widths[2], rows, columns).sigmoid()
        return self.down.T @ grid @ self.across


class VadqnMask(FrontEnd):
    """VADQN's weighted sum of a prior (the spectral residual of the blurred view) and self-attention."""

    def __init__(self, view: Shape, settings: SightSettings) -> None:
        super().__init__()
        self.share, self.pixels = settings.prior_share, settings.backbone == "nature"
        blur = GaussianFilter() if settings.gaussian else nn.Identity()
        self.prior = nn.Sequential(blur, SpectralResidual(*view[1:])) if self.share > 0 else None
        maps = view[0] if self.pixels else 1
        self.learned = SelfAttention(view, settings.mask_width, maps) if self.share < 1 else None

    def chain(self) -> list[Layer]:
        return []  # it has no ReLU

    def forward(self, view: Tensor) -> Tensor:
        parts: list[Tensor] = []
        if self.prior is not None:
            parts.append(self.share * self.prior(view if self.pixels else view.abs().mean(dim=1, keepdim=True)))
        if self.learned is not None:
            parts.append((1 - self.share) * self.learned(view))
        return sum(parts[1:], parts[0])
