"""Self-predictive representations (Schwarzer et al. 2021): foretell the encoder's output some actions ahead."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .networks import Encoder, QNetwork
from .settings import QRecipe


def unit_range(grid: Tensor) -> Tensor:
    """Scale each sample to [0, 1], so that an unrolled grid cannot blow up."""
    low, high = grid.amin(dim=(1, 2, 3), keepdim=True), grid.amax(dim=(1, 2, 3), keepdim=True)
    return (grid - low) / (high - low + 1e-5)


class Foresight(nn.Module):
    """The transition model, projection and predictor. They serve training alone, and are not exported."""

    def __init__(self, encoder: Encoder, recipe: QRecipe, actions: int) -> None:
        super().__init__()
        self.actions, self.mask_stages = actions, recipe.spr.mask_stages
        channels, width = encoder.shape[0], recipe.spr.projection or recipe.network.hidden
        self.last = nn.Conv2d(channels, channels, 3, padding=1)
        first = nn.Conv2d(channels + actions, channels, 3, padding=1)
        self.transition = nn.Sequential(first, nn.ReLU(), nn.GroupNorm(1, channels))
        self.projection = nn.Linear(encoder.shape.numel(), width) if recipe.spr.projection else None
        self.predictor = nn.Linear(width, width)

    def _projection(self, encoder: Encoder) -> list[nn.Parameter]:
        """Its weight and bias: its own or, as in SPR, those of the Q-network's dense layer without their noise."""
        return list((self.projection or encoder.dense[0]).parameters())[:2]

    def project(self, encoder: Encoder, grid: Tensor) -> Tensor:  # [B, channels, h, w] -> [B, width]
        return F.linear(encoder.flat(unit_range(grid)), *self._projection(encoder))

    def forward(self, encoder: Encoder, grid: Tensor, actions: Tensor) -> Tensor:  # actions [B, K] -> [B, K, width]
        grids = [grid]
        for action in actions.unbind(1):
            chosen = action[:, None] == torch.arange(self.actions, device=action.device)
            planes = chosen[:, :, None, None].expand(-1, -1, *grid.shape[2:]).float()
            grids.append(self.last(self.transition(torch.cat([unit_range(grids[-1]), planes], dim=1))).relu())
        predicted: Tensor = self.predictor(self.project(encoder, torch.stack(grids[1:], dim=1).flatten(0, 1)))
        return predicted.reshape(*actions.shape, -1)

    def moved(self, network: QNetwork, stage: int) -> list[nn.Parameter]:
        """What the SPR loss moves in stage 1 or 2 of DOAD. Stage 0 is plain SPR, which moves both sets at once."""
        encoder, masked = network.encoder, stage in self.mask_stages if stage else bool(self.mask_stages)
        first = [encoder.embed, encoder.convolutions, self.transition, self.last]
        moved = [*network.front_end.parameters()] if network.front_end and masked else []
        if stage != 2:
            moved += [encoder.bias, *(weights for module in first for weights in module.parameters())]
        if stage != 1:
            moved += [*self._projection(encoder), *self.predictor.parameters()]
        return moved
