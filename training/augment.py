"""Augmentation of prepared stacks, on the learner's device."""

import torch
from torch import Tensor
from torch.nn import functional as F

from .recipes import AugmentSettings

TONE_SEGMENTS = 8


def augment(stacks: Tensor, settings: AugmentSettings) -> Tensor:  # uint8 [B, planes, h, w] -> float, same shape
    """Change the tones of some frames and add noise. Many stacks come through nearly untouched."""
    count, planes, device = len(stacks), stacks.shape[1], stacks.device
    strengths = torch.rand((2, count, 1, 1), device=device) ** 2
    pixels = stacks.flatten(2)
    if settings.tone:
        # Each plane gets its own rising curve, made of straight segments with random slopes.
        slopes = (settings.tone * strengths[0] * torch.randn((count, planes, TONE_SEGMENTS), device=device)).softmax(2)
        curves = F.interpolate(F.pad(255 * slopes.cumsum(2), (1, 0)), size=256, mode="linear", align_corners=True)
        pixels = curves.gather(2, pixels.long())
    if settings.noise:
        pixels = pixels + 255 * settings.noise * strengths[1] * torch.randn(pixels.shape, device=device)
    return pixels.reshape(stacks.shape)
