import numpy as np
import pytest
from toys import CUE_SPEC, Recorder

from attnpolicy import InputError
from attnpolicy.envs import choose, describe, open_worlds
from attnpolicy.local import LocalPolicy
from attnpolicy.robustness.perturbations import make
from attnpolicy.robustness.transfer import open_changed
from attnpolicy.rollout import Game, match_actions, rollout
from attnpolicy.spec import EnvSpec

PONG_ACTIONS = ("NOOP", "FIRE", "RIGHT", "LEFT", "RIGHTFIRE", "LEFTFIRE")


def always(action):
    return LocalPolicy("", Recorder(CUE_SPEC.changed(actions=(action,))))


def play(env, policy, games, width=1):
    with open_worlds(env, width) as worlds:
        steps = [step for steps in rollout(policy, worlds, games) for step in steps]
    return [[step for step in steps if step.game is game] for game in games]


@pytest.mark.parametrize("options", [{}, {"grey": True}, {"first_action": -1}])
def test_gymnasium_games_are_played_whole_and_unclipped(options):
    spec = CUE_SPEC.changed(actions=("-1", "0", "1")) if "first_action" in options else CUE_SPEC
    env = EnvSpec(id="Cue-v0", options={"prize": 7, **options})
    for steps in play(env, LocalPolicy("", Recorder(spec)), [Game(seed) for seed in range(5)], width=2):
        assert [step.score for step in steps] == list(range(0, 71, 7))
        assert [step.terminated for step in steps] == [False] * 10 + [True]
        assert len({step.frame.tobytes() for step in steps}) > 5


def test_a_reward_that_is_not_finite_is_refused():
    with open_worlds(EnvSpec(id="Cue-v0"), 1) as worlds, pytest.raises(InputError, match="reward inf"):
        worlds[0]._env.unwrapped.prize = float("inf")
        list(rollout(LocalPolicy("", Recorder()), worlds, [Game(0)]))


def test_a_game_with_several_lives_is_one_episode():
    [steps] = play(describe("ALE/SpaceInvaders-v5"), always("FIRE"), [Game(0)])
    assert sum(step.life_lost for step in steps[:-1]) >= 2
    assert max(step.reward for step in steps) > 1
    assert steps[-1].terminated and steps[-1].score == sum(step.reward for step in steps)


def test_breakout_without_fire_stops_at_the_cap_and_auto_fire_ends_it():
    env = describe("ALE/Breakout-v5").changed(max_steps=400)
    env = env.changed(atari=env.atari.changed(sticky_actions=0))
    [stuck] = play(env, always("NOOP"), [Game(0)])
    assert (stuck[-1].index, stuck[-1].truncated, stuck[-1].terminated) == (400, True, False)
    [fired] = play(env.changed(atari=env.atari.changed(auto_fire=True)), always("NOOP"), [Game(0)])
    assert fired[-1].terminated and not fired[-1].truncated


@pytest.mark.parametrize(("env_id", "sticky"), [("ALE/Pong-v5", 0.25), ("PongNoFrameskip-v4", 0)])
def test_ten_steps_are_forty_emulator_frames(env_id, sticky):
    env = describe(env_id)
    assert env.atari.sticky_actions == sticky and env.max_steps * env.atari.frame_skip == 108_000
    with open_worlds(env, 1) as [world]:
        world.start(0)
        assert world.receive().frame.shape == (210, 160, 3)
        counts = []
        for _ in range(11):
            world.send(0)
            counts.append(world._env.recv()[-1]["episode_frame_number"][0])
        assert counts[-1] - counts[0] == 40


@pytest.mark.parametrize("typed", ["Pong", "ALE/Pong", "ale_py:ALE/Pong-v5", "ale_py:PongNoFrameskip"])
def test_every_spelling_of_an_atari_game_gets_its_settings(typed):
    assert describe(typed) == describe("PongNoFrameskip-v4" if "NoFrameskip" in typed else "ALE/Pong-v5")


def test_actions_are_matched_by_name_or_refused():
    env = describe("ALE/Pong-v5")
    with open_worlds(env.changed(atari=env.atari.changed(full_action_space=True)), 1) as [world]:
        assert world.actions[2] == "UP"
        assert match_actions(PONG_ACTIONS, world) == [0, 1, 3, 4, 11, 12]
    with pytest.raises(InputError, match="can choose FIRE, but ALE/Freeway-v5 has only NOOP, UP, DOWN"):
        play(describe("ALE/Freeway-v5"), always("FIRE"), [Game(0)])


@pytest.mark.parametrize("env", [EnvSpec(id="Cue-v0"), describe("ALE/Pong-v5").changed(max_steps=40)], ids=str)
def test_a_seed_gives_the_same_frames_in_any_order_and_on_any_world(env):
    def frames(seeds, width):
        games = [Game(seed, make("gaussian_noise", 0.1), epsilon=0.5) for seed in seeds]
        policy = LocalPolicy("", Recorder(CUE_SPEC.changed(actions=PONG_ACTIONS) if env.atari else CUE_SPEC))
        return {steps[0].game.seed: np.array([s.frame for s in steps]) for steps in play(env, policy, games, width)}

    forward, backward = frames([1, 2, 3], 1), frames([3, 2, 1], 2)
    assert all(np.array_equal(forward[seed], backward[seed]) for seed in (1, 2, 3))
    assert not np.array_equal(forward[1], forward[2])


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        (EnvSpec(id="CartPole-v1"), r"float32 arrays of shape \(4,\), not images"),
        (EnvSpec(id="FrozenLake-v1"), "a Discrete, not images"),
        (EnvSpec(id="Shaped-v0", options={"shape": [3, 64, 64]}), r"\(3, 64, 64\), not images"),
        (EnvSpec(id="Shaped-v0", options={"shape": [128]}), "not images"),
        (EnvSpec(id="Shaped-v0", options={"shape": [64, 64, 3], "dtype": "float32"}), "float32"),
        (EnvSpec(id="Shaped-v0", options={"shape": [64, 64, 3], "continuous": True}), "Box actions"),
        (EnvSpec(id="ALE/Pnog-v5"), "Did you mean.*Pong"),
        (EnvSpec(id="Cue-v0", options={"prise": 1}), "Did you mean 'prize'"),
        (EnvSpec(id="ALE/Pong-v5"), "env.atari"),
    ],
)
def test_other_environments_are_refused_with_the_reason(env, reason):
    with pytest.raises(InputError, match=reason), open_worlds(env, 1):
        pass


def test_a_policy_file_cannot_make_us_import_a_module():
    spec = CUE_SPEC.changed(env=EnvSpec(id="toys:Cue-v0", options={"prize": 2}))
    with pytest.raises(InputError, match="pass --env toys:Cue-v0"):
        choose(spec)
    assert choose(spec, "toys:Cue-v0") == spec.env


def test_another_game_keeps_the_policys_frame_skip():
    env = describe("ALE/Pong-v5")
    spec = CUE_SPEC.changed(env=env.changed(atari=env.atari.changed(frame_skip=2)))
    atari = choose(spec, "PongNoFrameskip-v4").atari
    assert (atari.frame_skip, atari.sticky_actions) == (2, 0)
    with pytest.raises(InputError, match="not an Atari game"):
        choose(CUE_SPEC, sticky_actions=0.1)


def screens(env, change, actions, seed=0):
    with open_changed(env, change, 1) as [world]:
        world.start(seed)
        arrivals = [world.receive()]
        for action in actions:
            world.send(action)
            arrivals.append(world.receive())
    return np.array([arrival.frame for arrival in arrivals]), [arrival[1:] for arrival in arrivals]


def test_the_usual_mode_is_the_usual_game_and_other_modes_are_not():
    env, actions = describe("ALE/Breakout-v5"), np.random.default_rng(0).integers(4, size=80).tolist()
    env = env.changed(atari=env.atari.changed(sticky_actions=0, noop_max=0, auto_fire=True))
    usual, same, harder = (screens(env, change, actions) for change in ({}, {"mode": 0}, {"difficulty": 1}))
    assert np.array_equal(usual[0], same[0]) and usual[1] == same[1] and any(lost for *_, lost in same[1])
    assert not np.array_equal(usual[0], harder[0])


def test_a_seed_fixes_a_game_in_another_mode():
    first, again, other = (screens(describe("ALE/Pong-v5"), {"mode": 1}, [2, 3] * 20, seed)[0] for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_another_frame_skip_keeps_the_time_that_a_game_may_take():
    for change in ({"frame_skip": 8}, {"repeat_actions": 2}):
        with open_changed(describe("ALE/Pong-v5").changed(max_steps=100), change, 1) as [world]:
            assert (world.spec.max_steps, world.rate) == (50, 7.5)


def test_any_environment_can_have_its_actions_repeated_or_stuck():
    env, actions = EnvSpec(id="Cue-v0"), [0, 1, 2, 0, 1]
    plain = screens(env, {}, np.repeat(actions, 2).tolist())
    frames, results = screens(env, {"repeat_actions": 2}, actions)
    assert np.array_equal(frames, plain[0][::2]) and results[-1][1]
    assert sum(reward for reward, *_ in results) == sum(reward for reward, *_ in plain[1])
    assert screens(env, {"sticky_actions": 0.999}, actions)[1] == screens(env, {}, [0] * 5)[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"mode": 7}, r"no mode 7. Choose from: \[0, 1\]"), ({"dificulty": 1}, "'difficulty'"), ({"frame_skip": 0}, "1")],
)
def test_a_change_that_the_game_lacks_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        screens(describe("ALE/Pong-v5"), change, [])


def test_a_delayed_action_reaches_the_world_late():
    [steps] = play(EnvSpec(id="Cue-v0"), LocalPolicy("", Recorder()), [Game(0, make("delayed_actions", 2))])
    assert [step.action for step in steps[2:]] == [step.decision.action for step in steps[:-2]]
    assert steps[-1].score < 10
