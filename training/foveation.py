"""Foveation (Khetarpal and Precup 2018): dim a frame except where a fixed saliency map is high."""

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from attnpolicy.spec import FrameSpec

from .attention import FrontEnd, Layer, Shape, SpectralResidual, stretch
from .borrowed import BorrowedSaliency
from .settings import SightSettings

SIDE = 64  # of the grey picture whose spectrum is taken (Hou and Zhang 2007)
LUMA = (0.299, 0.587, 0.114)


class SpectralSaliency(nn.Module):
    """Shrink to a square, take the spectral residual, blur, square, and scale the peak to 1."""

    down: Tensor
    across: Tensor
    blur: Tensor
    grey: Tensor

    def __init__(self, channels: int, rows: int, columns: int) -> None:
        super().__init__()
        side = min(SIDE, max(rows, columns))
        self.sides = side, side
        self.residual = SpectralResidual(side, side, white=255)
        constants = {
            "down": stretch(rows, side).T.contiguous(),
            "across": stretch(columns, side),
            "blur": torch.from_numpy(cv2.GaussianBlur(np.eye(side, dtype=np.float32), (1, 5), 8)),
            "grey": 255 * torch.tensor([LUMA if channels == 3 else (1.0,)]),
        }
        for name, constant in constants.items():
            self.register_buffer(name, constant, persistent=False)

    def forward(self, frames: Tensor) -> Tensor:  # [B, channels, h, w] from 0 to 1 -> [B, 1, side, side]
        grey = (self.grey @ frames.reshape(-1, frames.shape[1], frames[0, 0].numel())).reshape(-1, *frames.shape[2:])
        energy: Tensor = (self.blur @ self.residual(self.down @ grey @ self.across) @ self.blur.T).square()
        return energy[:, None]


class Foveation(FrontEnd):
    """S + alpha (1 - S), where S is the newest frame's saliency over its peak. It learns nothing."""

    down: Tensor
    across: Tensor

    def __init__(self, view: Shape, settings: SightSettings, frames: FrameSpec) -> None:
        super().__init__()
        self.alpha, self.size = settings.alpha, view[1:]
        self.planes = frames.channels if settings.backbone == "nature" else None
        self.saliency = (
            BorrowedSaliency(settings.saliency_model, frames)
            if settings.saliency_model
            else SpectralSaliency(self.planes or 1, *self.size)
        )
        down, across = map(stretch, self.saliency.sides, self.size)
        self.register_buffer("down", down.T.contiguous(), persistent=False)
        self.register_buffer("across", across, persistent=False)

    def chain(self) -> list[Layer]:
        return []

    def forward(self, view: Tensor) -> Tensor:
        picture = view[:, -self.planes :] if self.planes else view.abs().mean(dim=1, keepdim=True)
        found = self.saliency(picture).relu()
        weights = self.alpha + (1 - self.alpha) / found.amax(dim=(2, 3), keepdim=True).clamp(min=1e-12) * found
        stretched: Tensor = self.down @ weights @ self.across
        return stretched
