"""Front-ends: frames in, a map in [0, 1] out. The network sees frames times map."""

from torch import Tensor, nn


class CoarseMask(nn.Module):
    """A learned weight for each patch. It never falls below `floor`, so nothing is hidden for good."""

    def __init__(self, patch_values: int, floor: float, width: int = 8) -> None:
        super().__init__()
        self.floor = floor
        self.layers = nn.Sequential(nn.Conv2d(patch_values, width, 1), nn.ReLU(), nn.Conv2d(width, 1, 3, padding=1))

    def forward(self, patches: Tensor) -> Tensor:  # [B, values, h, w] -> [B, 1, h, w]
        logits: Tensor = self.layers(patches)
        return self.floor + (1 - self.floor) * logits.sigmoid()
