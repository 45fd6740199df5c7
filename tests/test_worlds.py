"""Worlds beyond Atari: dictionary observations, ViZDoom and CarRacing."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import attnpolicy
from attnpolicy import envs
from attnpolicy.envs import choose, describe, open_worlds
from attnpolicy.errors import InputError
from attnpolicy.rollout import Game, rollout
from attnpolicy.spec import FrameSpec, PolicySpec


class Cameras(gymnasium.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, names=("front", "wrist")):
        images = {name: spaces.Box(0, 255, (8, 10, 3), np.uint8) for name in names}
        self.observation_space = spaces.Dict(images | {"joints": spaces.Box(-1, 1, (7,))})
        self.seen = {name: np.full((8, 10, 3), 10 + at, np.uint8) for at, name in enumerate(names)}

    def reset(self, *, seed=None, options=None):
        return self.seen, {}

    def step(self, action):
        return self.seen, 0, False, False, {}


gymnasium.register("Cameras-v0", Cameras, disable_env_checker=True)


def play(spec, actions, seed=0):
    with open_worlds(spec, 1) as [world]:
        world.start(seed)
        arrivals = [world.receive()]
        for action in actions:
            world.send(action)
            arrivals.append(world.receive())
            if arrivals[-1].terminated or arrivals[-1].truncated:
                break
        return world, arrivals


def test_the_image_is_named_by_its_key_or_is_the_only_one():
    for spec, level in [
        (describe("Cameras-v0[wrist]"), 11),
        (describe("Cameras-v0['front']"), 10),
        (describe("Cameras-v0").changed(options={"names": ["only"]}), 10),
    ]:
        assert [np.unique(arrival.frame).tolist() for arrival in play(spec, [0])[1]] == [[level]] * 2


def test_a_policy_keeps_its_key_unless_another_is_named():
    policy = PolicySpec(frames=FrameSpec(height=8, width=8), actions=("0", "1"), env=describe("Cameras-v0[wrist]"))
    keys = [choose(policy, name).image_key for name in (None, "Cameras-v0", "Cameras-v0[front]")]
    assert keys == ["wrist", "wrist", "front"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Cameras-v0", r"several images: front, wrist.*--env 'Cameras-v0\[front\]'"),
        ("Cameras-v0[writs]", "wrist"),
        ("Cameras-v0[joints]", "front"),
        ("CarRacing-v3[screen]", "not a dictionary"),
    ],
)
def test_a_wrong_or_missing_key_names_the_images(name, message):
    with pytest.raises(InputError, match=message):
        play(describe(name), [])


@pytest.mark.parametrize(("name", "extra"), [("VizdoomMyWayHome-v1", "doom"), ("CarRacing-v3", "racing")])
def test_a_missing_extra_gets_its_install_command(name, extra, monkeypatch):
    monkeypatch.setattr(envs, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=rf"pip install '\.\[{extra}\]'"):
        play(describe(name), [])


def test_doom_runs_with_no_display_repeats_by_seed_and_leaves_no_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DISPLAY", raising=False)
    runs = [play(describe("VizdoomHealthGathering-v1"), [2] * 200, seed) for seed in (1, 1, 2)]
    world, arrivals = runs[0]
    assert world.actions == ("NOOP", "MOVE_FORWARD", "TURN_RIGHT", "TURN_LEFT") and world.rate == 35 / 4
    assert sum(a.reward for a in arrivals) == 284 and arrivals[-1].terminated and arrivals[-1].frame.any()
    first, same, other = (run[1][30].frame for run in runs)
    assert first.shape == (120, 160, 3) and np.array_equal(first, same) and not np.array_equal(first, other)
    assert not list(tmp_path.iterdir())


def test_running_out_of_time_in_the_maze_is_a_truncation():
    arrivals = play(describe("VizdoomMyWayHome-v1"), [0] * 600)[1]
    assert (len(arrivals), arrivals[-1].terminated, arrivals[-1].truncated) == (526, False, True)


def test_car_racing_has_five_actions_and_rewards_driving(monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    world, arrivals = play(describe("CarRacing-v3"), [3] * 40)
    assert len(world.actions) == 5 and arrivals[-1].frame.shape == (96, 96, 3)
    assert sum(a.reward > 0 for a in arrivals) > 2


def test_the_shipped_doom_agent_outlives_random_play():
    policy = attnpolicy.load("doom-health")
    with open_worlds(policy.spec.env.changed(max_steps=275), 1) as worlds:
        *_, [last] = rollout(policy, worlds, [Game(0, saliency="attention")])
    assert last.score >= 1000 and 0.68 < last.decision.saliency.min() < 0.75 < last.decision.saliency.max()
