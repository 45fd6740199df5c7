"""Each part of the recipes, on values small enough to check on paper."""

import math
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from attnpolicy.model import Outputs
from attnpolicy.spec import FrameSpec
from attnpolicy.training import attention, colours
from attnpolicy.training.actor import Explorer
from attnpolicy.training.foresight import unit_range
from attnpolicy.training.losses import q_loss, q_target, spr_loss
from attnpolicy.training.networks import Head, NoisyLinear, QNetwork
from attnpolicy.training.recipes import RECIPES
from attnpolicy.training.renewal import awaken, dormancy_scores, dormant_shares
from attnpolicy.training.settings import NetworkSettings

T = torch.tensor
PIXELS = NetworkSettings(backbone="nature")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_shift_moves_four_groups_and_fills_with_zeros():
    moved = attention.Shift(8)(T([[1.0, 2.0], [3.0, 4.0]]).expand(1, 8, 2, 2))[0].flatten(1).tolist()
    right, left, down, up = [0, 1, 0, 3], [2, 0, 4, 0], [0, 0, 1, 2], [3, 4, 0, 0]
    assert moved == [right, right, left, left, down, down, up, up]


@pytest.mark.parametrize(
    ("kind", "squash", "weights"),
    [
        (attention.FicMask, None, [0.25, 0.75]),
        (attention.FicMask, "relu", [0, 1]),  # the naive mask
        (attention.DoadMask, None, [0.5, 0.75]),
        (attention.DoadMask, "sigmoid", [0.25, 0.75]),
    ],
)
def test_a_mask_squashes_as_its_paper_says(kind, squash, weights):
    mask = kind((4, 8, 12), PIXELS.changed(squash=squash)).requires_grad_(False)
    mask.chain()[-1].weight.zero_()
    for logit, weight in zip((-math.log(3), math.log(3)), weights, strict=True):
        mask.chain()[-1].bias.fill_(logit)
        found = mask(torch.rand(1, 4, 8, 12))
        assert found.shape[2:] == (8, 12) and found.numpy() == pytest.approx(weight)


def test_the_papers_networks_have_their_published_shapes():
    doad, dqn = (QNetwork(RECIPES[name].frames, RECIPES[name].network, 6) for name in ("doad", "dqn"))
    shapes = [tuple(layer.weight.shape) for layer in doad.front_end.chain()]
    assert shapes == [(32, 4, 3, 3), (64, 32, 3, 3), (32, 64, 3, 3), (4, 32, 3, 3)]
    assert sum(weights.numel() for weights in dqn.parameters()) == 8224 + 32832 + 36928 + 1606144 + 3078


def test_the_gaussian_filter_follows_its_mean_and_variance():
    blur, dot = attention.GaussianFilter().requires_grad_(False), torch.zeros(9, 9)
    dot[4, 4] = 1
    blur.log_variance.fill_(math.log(1 / math.log(4)))  # so that the weight at a distance d is 2 ** -(d * d)
    kernel = T([1.0, 8, 16, 8, 1]) / 34
    assert blur(dot)[2:7, 2:7].numpy() == pytest.approx(kernel.outer(kernel).numpy())
    blur.mean.fill_(1)
    assert divmod(int(blur(dot).argmax()), 9) == (3, 3)
    assert blur(torch.ones(9, 9)).numpy() == pytest.approx(1)


@given(st.integers(3, 12), st.integers(3, 12), st.integers(0, 99))
def test_the_spectral_residual_equals_one_made_with_an_fft(rows, columns, seed):
    picture = np.random.default_rng(seed).random((rows, columns))
    spectrum = np.fft.fft2(picture)
    amplitude = np.hypot(abs(spectrum), attention.AMPLITUDE_FLOOR)
    level = np.log1p(amplitude)
    pooled = np.mean([np.roll(level, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1)], axis=0)
    expected = abs(np.fft.ifft2(np.exp(level - pooled) * spectrum / amplitude))
    found = attention.SpectralResidual(rows, columns)(T(picture).float())
    assert found.numpy() == pytest.approx(expected / expected.max(), abs=1e-4)


def test_the_spectral_residual_of_a_lone_dot_is_that_dot():
    dot = torch.zeros(4, 4)
    dot[1, 2] = 0.5  # its spectrum is flat, so the residual is 1 everywhere and the phase alone remains
    assert attention.SpectralResidual(4, 4)(dot).numpy() == pytest.approx(2 * dot.numpy(), abs=1e-4)


def test_self_attention_mixes_values_by_the_softmax_of_keys_times_queries():
    layer = attention.SelfAttention((1, 1, 2), width=1, maps=1).requires_grad_(False)
    layer.project.weight.copy_(T([math.log(3), 1, 4]).reshape(3, 1, 1, 1))
    layer.project.bias.copy_(T([0.0, 1, 0]))
    # Keys 0 and ln 3, queries 1 and 2, values 0 and 4: the weights are (1/2, 1/2) and (1/4, 3/4).
    assert layer(T([[[[0.0, 1.0]]]])).logit().flatten().tolist() == pytest.approx([2, 3], abs=1e-5)


def test_vadqn_adds_its_two_maps_and_can_drop_either():
    view = torch.rand(2, 4, 20, 20)
    both, prior, learned = (attention.VadqnMask((4, 20, 20), PIXELS.changed(prior_share=s)) for s in (0.25, 1, 0))
    assert torch.allclose(both(view), 0.25 * prior(view) + 0.75 * both.learned(view))
    assert prior.learned is None and learned.prior is None
    assert not list(attention.VadqnMask((4, 20, 20), PIXELS.changed(prior_share=1, gaussian=False)).parameters())


def test_vadqn_acts_on_raw_frames_in_a_share_of_the_worlds():
    network = QNetwork(FrameSpec(height=16, width=16), NetworkSettings(front_end="vadqn"), 2)
    stacks = torch.randint(256, (1, 4, 16, 16), dtype=torch.uint8)
    raw = network.outputs(network.encoder.grid(network.view(stacks), None)).squeeze(2)
    values = network(stacks.expand(400, -1, -1, -1), raw_share=0.25)[0]
    is_raw, is_attended = (torch.isclose(values, v, atol=1e-6).all(dim=1) for v in (raw, network(stacks)[0]))
    assert (is_raw != is_attended).all() and is_raw.float().mean() == pytest.approx(0.25, abs=0.06)


@pytest.mark.parametrize(("dueling", "values"), [(True, [9, 11]), (False, [10, 1])])
def test_a_dueling_head_adds_the_value_to_centred_advantages(dueling, values):
    head = Head(NetworkSettings(hidden=1, dueling=dueling), actions=2).requires_grad_(False)
    head.out.bias.copy_(T([10.0, 1, 3])[: head.rows])
    assert head.values(head(torch.zeros(1, 1))).tolist() == [values]


def test_a_categorical_value_is_the_mean_of_its_distribution():
    head = Head(NetworkSettings(atoms=3, value_limit=2), actions=1)
    assert head.values(T([[1.0, 1, 2]]).log()).item() == pytest.approx(0.5)


def test_a_categorical_target_is_shared_between_the_nearest_atoms():
    later = T([[[0.1, 0.1, 0.8], [0.5, 0.25, 0.25]]]).log().expand(3, 2, 3)  # the first action is a decoy
    target = q_target(T([[0.0, 1]] * 3), later, T([0.5, 0, -0.25]), T([1.0, 1, 0]), T([-1.0, 0, 1]))
    assert target.numpy() == pytest.approx(np.array([[0.25, 0.375, 0.375], [0.5, 0.25, 0.25], [0.25, 0.75, 0]]))


def test_the_loss_is_hubers_for_values_and_kl_for_distributions():
    loss, error = q_loss(T([[0.5], [-3.0]]), torch.zeros(2, 1))
    assert (loss.tolist(), error.tolist()) == ([0.125, 2.5], [0.5, 3])
    assert q_loss(torch.zeros(2, 2), T([[1.0, 0], [0.5, 0.5]]))[0].tolist() == pytest.approx([math.log(2), 0])


def test_a_noisy_layer_draws_for_each_row_and_only_in_training():
    layer, rows = NoisyLinear(4, 1, sigma=1).requires_grad_(False), torch.ones(20_000, 4)
    noisy, plain = layer(rows), layer.eval()(rows)
    assert plain.std() < 1e-6 and (noisy - plain).mean() == pytest.approx(0, abs=0.03)
    unit = math.sqrt(2 / math.pi)  # the variance of one factor, which is the mean of |N(0, 1)|
    assert noisy.var() == pytest.approx(0.5**2 * unit * (4 * unit + 1), rel=0.05)


def test_the_spr_loss_goes_by_angle_and_skips_steps_past_the_games_end():
    predicted, target = T([[[1.0, 0], [1, 0], [1, 0]]] * 2), T([[[5.0, 0], [0, 2], [-1, 0]]] * 2)
    assert spr_loss(predicted, target, T([[1, 1, 1], [1, 1, 0]])).tolist() == pytest.approx([2, 2 / 3])
    assert unit_range(T([[[[2.0, 3, 6]]]])).flatten().tolist() == pytest.approx([0, 0.25, 1], abs=1e-5)


def test_a_units_score_is_its_share_of_the_layers_activity():
    assert dormancy_scores(T([[0.0, 2, -4], [0, 0, 6]]), 3).tolist() == pytest.approx([0, 0.5, 2.5])
    assert dormancy_scores(T([[1.0, 0, 3, 0]]), 2).tolist() == [2, 0]  # two cells of two channels
    assert dormancy_scores(torch.zeros(1, 1, 2, 2), 1).tolist() == [0]


@pytest.mark.parametrize("at", range(5))
def test_awakening_revives_a_dead_unit_and_leaves_the_values_alone(at):
    settings = PIXELS.changed(front_end="fic", mask_width=4, channels=(4, 4), hidden=4, noisy=0.5)
    network = QNetwork(FrameSpec(height=28, width=28), settings, 2).requires_grad_(False).eval()
    for name, weights in network.named_parameters():
        if name.endswith("bias"):
            weights.fill_(1)  # so that no other unit is dormant
    layer = [*network.front_end.chain()[:3], network.encoder.convolutions[1], network.encoder.dense[0]][at]
    layer.bias[1] = -100
    stacks, weights = torch.randint(256, (8, 4, 28, 28), dtype=torch.uint8), layer.weight.clone()
    shares, values = dormant_shares(network, stacks), network(stacks)[0]
    assert shares == pytest.approx({"all": 1 / 25, "mask": (at < 3) / 13})
    awaken(network, stacks, 0.1)
    changed = (layer.weight != weights).movedim(int(at == 2), 0).flatten(1).all(dim=1)
    assert changed.tolist() == [False, True, False, False] and layer.bias.tolist() == [1, 0, 1, 1]
    assert torch.allclose(network(stacks)[0], values, atol=1e-6)


def test_random_actions_are_held_and_make_up_their_share():
    spec = SimpleNamespace(actions=range(1000))
    model = SimpleNamespace(spec=spec, version="", run=lambda *_: Outputs(np.zeros((50, 1000), np.float32), None))
    explorer = Explorer(model, worlds=50, longest=30)
    explorer.epsilon = 0.2
    actions = np.array([explorer.run(None).values.argmax(axis=1) for _ in range(1000)])
    assert (actions > 0).mean() == pytest.approx(0.2, abs=0.02)
    held = [((actions[lag:] == actions[:-lag]) & (actions[lag:] > 0)).mean() for lag in (1, 20, 30)]
    assert held[0] > 0.1 and held[1] > 0.002 and held[2] < 0.0005


@pytest.mark.parametrize(("blocks", "channel"), [("red", 0), ("blue", 2)])
def test_only_the_blocking_colours_gap_is_open(blocks, channel):
    env, score = gymnasium.make(f"{colours.__name__}:Walls-v0", blocks=blocks), np.zeros(2)
    for seed in range(20):
        for at, watched in enumerate((channel, 2 - channel)):
            frame, over = env.reset(seed=seed)[0], False
            while not over:
                frame, reward, over, *_ = env.step(frame[..., watched].max(axis=0).argmin() // colours.CELL)
                score[at] += reward / 20
    assert score == pytest.approx([10, 2], abs=0.7)
