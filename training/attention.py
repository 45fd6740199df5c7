"""Front-ends: frames in, a map in [0, 1] out. The network sees frames times map."""

import torch
from torch import Tensor, nn


class CoarseMask(nn.Module):
    """A learned weight for each patch. It never falls below `floor`, so nothing is hidden for good."""

    def __init__(self, patch_values: int, floor: float, width: int = 8) -> None:
        super().__init__()
        self.floor = floor
        self.detect = nn.Conv2d(patch_values, width, 1)
        self.weigh = nn.Conv2d(width, 1, 3, padding=1)
        # Start low on quiet patches and high on busy ones. From a flat start the map stays flat, because the
        # encoder learns to make up for any level sooner than the mask learns to tell patches apart.
        with torch.no_grad():
            self.weigh.weight.fill_(0.05)[:, :, 1, 1] = 1.0
            for bias, value in ((self.detect.bias, 0.0), (self.weigh.bias, -2.0)):
                assert bias is not None
                bias.fill_(value)

    def forward(self, patches: Tensor) -> Tensor:  # [B, values, h, w] -> [B, 1, h, w]
        logits: Tensor = self.weigh(self.detect(patches).relu())
        return self.floor + (1 - self.floor) * logits.sigmoid()
