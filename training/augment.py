"""Augmentation of prepared stacks, on the learner's device."""

import torch
from torch import Tensor
from torch.nn import functional as F

from .settings import AugmentSettings

TONE_SEGMENTS = 8
STACKS_PER_FIELD = 8


def augment(stacks: Tensor, settings: AugmentSettings) -> Tensor:  # [B, planes, h, w] -> float, same shape
    """Change the tones of some frames and add noise. Many stacks come through nearly untouched."""
    count, planes, device = len(stacks), stacks.shape[1], stacks.device
    strengths = torch.rand((2, count, 1, 1), device=device) ** 2
    pixels = stacks.flatten(2)
    if settings.tone:
        # Each plane gets its own rising curve, made of straight segments with random slopes.
        slopes = (settings.tone * strengths[0] * torch.randn((count, planes, TONE_SEGMENTS), device=device)).softmax(2)
        curves = F.interpolate(F.pad(255 * slopes.cumsum(2), (1, 0)), size=256, mode="linear", align_corners=True)
        pixels = curves.gather(2, pixels.long().clamp_(max=255))
    if settings.noise:
        # Drawing noise costs more than learning from it, so each field serves several stacks.
        fields = torch.randn((-(-count // STACKS_PER_FIELD), *pixels.shape[1:]), device=device)
        noise = fields[torch.arange(count, device=device) % len(fields)]
        pixels = noise.mul_(255 * settings.noise * strengths[1]).add_(pixels)
    return pixels.reshape(stacks.shape)


def jitter(stacks: Tensor, settings: AugmentSettings) -> Tensor:  # uint8 [B, planes, h, w] -> same shape
    """DrQ's augmentation: move each stack by a few pixels, repeating its edges, and scale its intensity."""
    count, device = len(stacks), stacks.device
    if edge := settings.shift:
        down, across = torch.randint(2 * edge + 1, (2, count), device=device)
        padded = F.pad(stacks, (edge,) * 4, mode="replicate")
        windows = padded.unfold(2, stacks.shape[2], 1).unfold(3, stacks.shape[3], 1)
        stacks = windows[torch.arange(count, device=device), :, down, across]
    if settings.intensity:
        return stacks * (1 + settings.intensity * torch.randn((count, 1, 1, 1), device=device).clamp_(-2, 2))
    return stacks
