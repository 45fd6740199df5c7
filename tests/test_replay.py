from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import flat

from attnpolicy.frames import prepare, push
from attnpolicy.spec import FrameSpec
from attnpolicy.training.losses import action_gap, q_target
from attnpolicy.training.replay import Replay
from attnpolicy.training.settings import QRecipe, SprSettings

SMALL = FrameSpec(height=16, width=16)


def recipe(**changes):
    return QRecipe(**{"frames": SMALL, "worlds": 1, "replay": 64, "warm_up": 1, "clip_rewards": False} | changes)


def game(frames, levels, rewards=None, end="terminated", life_lost_at=None):
    """The steps of one game whose frames are flat, at the given grey levels."""
    stack, steps = None, []
    for index, level in enumerate(levels):
        stack, last = push(frames, stack, prepare(frames, flat(level))), index == len(levels) - 1
        steps.append(
            SimpleNamespace(
                index=index,
                action=level % 5,
                reward=rewards[index - 1] if rewards and index else 0,
                last=last,
                terminated=last and end == "terminated",
                life_lost=index == life_lost_at,
                observation=stack,
            )
        )
    return steps


def filled(recipe, *worlds):
    replay = Replay(recipe, torch.device("cpu"))
    for row in zip(*worlds, strict=False):
        replay.add(row)
    torch.manual_seed(0)
    return replay


def drawn_from(replay, place):
    drawn = replay.sample(500)
    at = drawn.start.tolist().index(place)
    return type(drawn)(*(field[at : at + 1] for field in drawn))


@pytest.mark.parametrize(("end", "target"), [("terminated", 2), ("truncated", 4)])
def test_a_target_stops_at_the_episodes_end(end, target):
    steps = game(SMALL, [1, 2, 3], [1, 2], end) + game(SMALL, [4, 5, 6, 7], [100, 100, 100])
    first = drawn_from(filled(recipe(discount=0.5, n_step=3), steps), 0)
    values = torch.tensor([[8.0, -50.0]])
    assert q_target(values, values[..., None], first.reward, first.discount, torch.zeros(1)).item() == target


def test_the_frame_after_a_truncation_is_the_last_one_and_not_the_reset():
    replay = filled(recipe(n_step=1), game(SMALL, range(10), end="truncated") + game(SMALL, range(3)))
    assert replay.stacks(drawn_from(replay, 8).end)[0, :, 0, 0].tolist() == [6, 7, 8, 9]


@pytest.mark.parametrize(("ends", "reward", "discount"), [(True, 1, 0), (False, 2, 1)])
def test_a_lost_life_ends_the_target_and_rewards_are_clipped(ends, reward, discount):
    settings = recipe(discount=1, n_step=2, life_loss_ends=ends, clip_rewards=True)
    first = drawn_from(filled(settings, game(SMALL, range(6), [4, 7, 10, 0, 0], life_lost_at=1)), 0)
    assert (first.reward.item(), first.discount.item()) == (reward, discount)


def test_double_q_values_the_choosers_action_by_the_target():
    chooser, target = torch.tensor([[1.0, 9.0], [9.0, 1.0]]), torch.tensor([[70.0, 2.0], [4.0, 70.0]])
    reward, discount = torch.tensor([1.0, 3.0]), torch.tensor([0.5, 0.0])
    assert q_target(chooser, target[..., None], reward, discount, torch.zeros(1)).tolist() == [[2], [3]]


def test_the_action_gap_is_zero_for_the_best_action_alone():
    assert action_gap(torch.tensor([[1.0, 4.0, -9.0], [1.0, 4.0, -9.0]]), torch.tensor([0, 1])).tolist() == [3, 0]


@given(
    st.lists(st.lists(st.integers(2, 12), min_size=8, max_size=10), min_size=1, max_size=2),
    st.integers(1, 4),
    st.sampled_from(["repeat", "zeros"]),
    st.sampled_from(["grey", "rgb"]),
)
def test_samples_are_what_was_played_also_after_the_ring_wraps(lengths, n_step, padding, colour):
    frames, levels = SMALL.changed(padding=padding, colour=colour), iter(range(1, 255))
    worlds = [[s for n in row for s in game(frames, [next(levels) for _ in range(n)], [1] * n)] for row in lengths]
    replay = filled(
        recipe(frames=frames, worlds=len(worlds), replay=16 * len(worlds), n_step=n_step, discount=1), *worlds
    )
    played = {int(step.observation[-1, 0, 0]): step for world in worlds for step in world}
    drawn = replay.sample(100)
    for start, end, action, reward in zip(
        *map(replay.stacks, (drawn.start, drawn.end)), drawn.action, drawn.reward, strict=True
    ):
        first, later = int(start[-1, 0, 0]), int(end[-1, 0, 0])
        assert np.array_equal(start, played[first].observation) and np.array_equal(end, played[later].observation)
        assert action == played[first].action
        assert 0 < reward == later - first == played[later].index - played[first].index
        assert reward == n_step or played[later].last


def test_priorities_set_how_often_a_step_is_drawn_and_weights_undo_it():
    replay = filled(recipe(n_step=1, priority_exponent=0.5, importance_exponent=1), game(SMALL, range(3)))
    replay.prioritise(torch.tensor([0, 1]), torch.tensor([-9.0, 1.0]))
    drawn = replay.sample(10_000)
    assert (drawn.start == 0).float().mean() == pytest.approx(0.75, abs=0.02)
    assert drawn.weight[drawn.start == 0].sum() / drawn.weight.sum() == pytest.approx(0.5, abs=0.02)


def test_the_future_has_the_actions_that_led_to_it_and_stops_with_the_game():
    replay = filled(recipe(n_step=1, spr=SprSettings(steps=3)), game(SMALL, [1, 2, 3]) + game(SMALL, [4, 5, 6, 7, 8]))
    places, actions, valid = replay.future(torch.tensor([0, 3]), 3)
    assert places.tolist() == [[1, 2, 3], [4, 5, 6]] and actions.tolist() == [[1, 2, 3], [4, 0, 1]]
    assert valid.tolist() == [[True, True, False], [True, True, True]]
    assert set(replay.sample(200).start.tolist()) == {0, 1, 3, 4}  # later steps lack three more


def test_each_frame_is_stored_once():
    replay = Replay(recipe(frames=FrameSpec(height=84, width=84), replay=10_000), torch.device("cpu"))
    storages = {
        t.untyped_storage().data_ptr(): t.untyped_storage().nbytes()
        for t in vars(replay).values()
        if torch.is_tensor(t)
    }
    assert sum(storages.values()) == pytest.approx(71e6, rel=0.01)
