import pytest
import torch

from attnpolicy.training.augment import augment, jitter
from attnpolicy.training.settings import AugmentSettings

RAMP = torch.arange(256, dtype=torch.uint8).reshape(16, 16).expand(200, 4, 16, 16)


def test_tone_curves_keep_the_order_and_range_of_levels_and_differ_between_frames():
    torch.manual_seed(0)
    toned = augment(RAMP, AugmentSettings(tone=1.2)).flatten(2)
    assert (toned.diff(dim=2) > 0).all()
    assert toned[..., 0].abs().max() == 0 and toned[..., -1].numpy() == pytest.approx(255, abs=1e-3)
    change = (toned - RAMP.flatten(2)).abs().amax(dim=(1, 2))
    assert change.min() < 1 and change.max() > 80
    assert (toned[:, 0] - toned[:, 1]).abs().max() > 80


def test_noise_is_centred_and_at_most_its_setting():
    torch.manual_seed(0)
    added = augment(RAMP, AugmentSettings(noise=0.04)) - RAMP
    assert added.mean() == pytest.approx(0, abs=0.1)
    assert added.std(dim=(1, 2, 3)).max() == pytest.approx(10.2, abs=0.6)


def test_a_shift_moves_a_whole_stack_and_repeats_its_edges():
    torch.manual_seed(0)
    stacks = torch.arange(6, dtype=torch.uint8).reshape(2, 3).expand(200, 4, 2, 3)
    moved = jitter(stacks, AugmentSettings(shift=1))
    assert (moved == moved[:, :1]).all()
    found = {tuple(stack[0].flatten().tolist()) for stack in moved}
    assert len(found) == 9 and {(0, 1, 2, 3, 4, 5), (0, 0, 1, 3, 3, 4), (4, 5, 5, 4, 5, 5)} < found


def test_intensity_scales_a_whole_stack_by_at_most_two_deviations():
    torch.manual_seed(0)
    scaled = jitter(torch.full((500, 4, 2, 2), 100, dtype=torch.uint8), AugmentSettings(intensity=0.05))
    assert (scaled == scaled[:, :1, :1, :1]).all()
    assert (scaled.min().item(), scaled.max().item()) == pytest.approx((90, 110))
