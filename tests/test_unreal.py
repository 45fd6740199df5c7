"""The actor-critic learner: its sums, its memory, its auxiliary tasks, and its export."""

import gymnasium
import numpy as np
import onnx
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from toys import noise
from training_toys import CPU, Recording, Stop

import attnpolicy
from attnpolicy.envs import describe, open_worlds
from attnpolicy.rollout import Game, rollout
from attnpolicy.spec import PolicySpec
from attnpolicy.training import runs, trainer
from attnpolicy.training.export import export_network, export_run
from attnpolicy.training.losses import lambda_returns, pixel_change, policy_loss
from attnpolicy.training.recipes import assign, make_plan
from attnpolicy.training.unreal import Scale, UnrealLearner

SMALL = [
    *("frames.height=20", "frames.width=24", "network.channels=[8,8]", "network.hidden=32", "network.memory=32"),
    *("worlds=8", "rollout=5", "replay=800", "evaluation_games=40", "learning_rate=0.003"),
]
TASKS = ("pixel_control", "value_replay", "reward_prediction")


class FirstColour(gymnasium.Env):
    """The first frame is red or blue, and the next two are black. Naming the colour on the last earns 1."""

    observation_space, action_space = spaces.Box(0, 255, (20, 24, 3), np.uint8), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.colour, self.steps = self.np_random.integers(2), 0
        return np.full((20, 24, 3), [(255, 0, 0), (0, 0, 255)][self.colour], np.uint8), {}

    def step(self, action):
        self.steps += 1
        over = self.steps == 3
        return np.zeros((20, 24, 3), np.uint8), float(over and action == self.colour), over, False, {}


gymnasium.register("FirstColour-v0", FirstColour, disable_env_checker=True)


def plan(name, env, *assignments):
    return assign(make_plan(name, describe(env)), [*SMALL, *assignments])


def warmed(name, *assignments, rows=26):
    """A learner after some rows of play, with its spec and all of its steps."""
    torch.manual_seed(0)
    run = plan(name, "Cue-v0", *assignments)
    learner, played = UnrealLearner(run.recipe, 3, CPU), []
    online = learner.online
    spec = PolicySpec(
        frames=run.recipe.frames, actions=tuple("012"), attention=bool(online.front_end), state_size=online.state_size
    )
    with open_worlds(run.env, 8) as worlds:
        loop = rollout(learner.actor(spec, None, 0), worlds, map(Game, range(1000)))
        for _, steps in zip(range(rows), loop, strict=False):
            learner.observe(steps, 0)
            played.append(steps)
    return learner, spec, played


@pytest.mark.parametrize(
    ("ends", "terminals", "decay", "expected"),
    [
        ([0, 0, 0], [0, 0, 0], 1, [1 + 1 + 1 + 4, 2 + 2 + 8, 4 + 16]),
        ([0, 0, 0], [0, 0, 0], 0, [1 + 50, 2 + 4, 4 + 16]),
        ([0, 1, 0], [0, 1, 0], 1, [1 + 1, 2, 4 + 16]),
        ([0, 1, 0], [0, 0, 0], 1, [1 + 1 + 2, 2 + 4, 4 + 16]),  # truncated, so the last frame's value counts
        ([0, 0, 0], [0, 1, 0], 0.5, [1 + 25 + 0.5, 2, 4 + 16]),  # a life is lost
    ],
)
def test_returns_stop_at_the_end_of_their_episode(ends, terminals, decay, expected):
    flags = (torch.tensor(given).bool() for given in (ends, terminals))
    returns = lambda_returns(torch.tensor([1.0, 2, 4]), torch.tensor([100.0, 8, 32]), *flags, 0.5, decay)
    assert returns.tolist() == expected


def test_the_policy_loss_weighs_the_taken_actions_log_odds():
    odds = torch.tensor([[0.25, 0.75], [0.5, 0.5]])
    loss, entropy = policy_loss(odds.log() + 7, torch.tensor([0, 1]), torch.tensor([2.0, -1]))
    assert loss.tolist() == pytest.approx([2 * np.log(4), -np.log(2)]) and entropy[1] == pytest.approx(np.log(2))


def test_pixel_change_is_the_mean_difference_in_each_central_cell():
    frames = torch.zeros((3, 1, 3, 12, 12), dtype=torch.uint8)
    frames[1, 0, 0, 2:6, 6:10] = 255  # one channel of the upper right cell comes and goes
    frames[1, 0, :, :2] = 255  # outside the centre
    assert pixel_change(frames, (2, 2)).flatten().tolist() == pytest.approx([0, 1 / 3, 0, 0] * 2)


@given(st.lists(st.floats(-1000, 1000), min_size=2, max_size=5))
def test_new_units_leave_the_critics_values_as_they_were(returns):
    scale, critic, features = Scale(), torch.nn.Linear(2, 1), torch.eye(2)
    before = critic(features)
    scale.follow(torch.tensor(returns), critic)
    mean, spread = scale()
    assert mean == pytest.approx(np.mean(returns), abs=1e-3)
    assert torch.allclose(mean + spread * critic(features), before, atol=1e-3)


def test_learning_sees_the_states_that_acting_had_across_games():
    learner, _, played = warmed("attentive-unreal", "rollout=30")  # so that no update has come yet
    online, replay, places = learner.online, learner.replay, torch.arange(8 * 26).reshape(26, 8)
    features = online.encoder(learner._look(places.flatten())[2]).unflatten(0, places.shape)
    outputs = online.unroll(features, learner.states[places], replay.reward[places], replay.age[places] == 0)
    going_on = replay.age[places[1:]] > 0
    assert not going_on.all() and not learner.states[places[1:]][~going_on].any()
    assert torch.allclose(outputs[:-1][going_on], learner.states[places[1:]][going_on][:, :32], atol=1e-3)
    actions = torch.tensor([[step.action for step in steps] for steps in played[:-1]])
    assert torch.equal(learner.states[places[1:], 64:].argmax(dim=2)[going_on], actions[going_on])
    assert len(actions.unique()) == 3


@pytest.mark.parametrize(
    ("task", "moved"),
    [
        ("policy", "encoder entering recurring actor"),
        ("value_replay", "encoder entering recurring critic"),
        ("pixel_control", "encoder entering recurring pixels"),
        ("reward_prediction", "encoder predictor"),
    ],
)
def test_each_loss_moves_its_own_head_and_what_lies_beneath(task, moved):
    learner = warmed("unreal")[0]
    learner.losses()[0][task].backward()
    parts = dict(learner.online.named_children()) | {"pixels": learner.pixels, "predictor": learner.predictor}
    reached = {
        name for name, part in parts.items() if any(w.grad is not None and w.grad.any() for w in part.parameters())
    }
    assert reached == set(moved.split())


@pytest.mark.parametrize("off", [*([task] for task in TASKS), TASKS])
def test_each_task_can_be_turned_off(off):
    learner = warmed("unreal", *(f"{task}=0" for task in off), rows=11)[0]
    assert set(learner.losses()[0]) == {"policy", "critic", *TASKS} - set(off)


def test_rare_rewards_are_half_of_what_the_predictor_is_asked(monkeypatch):
    learner, asked = warmed("unreal", rows=90)[0], []
    learner.replay.reward.zero_()[8 * 5 + 3] = 1
    monkeypatch.setattr("torch.nn.functional.cross_entropy", lambda _, signs, **__: asked.append(signs) or signs)
    for _ in range(50):
        learner._prediction_loss(learner.predictor)
    assert torch.cat(asked).bincount().tolist() == pytest.approx([0, 200, 200], abs=35)


def test_a_recorded_update_replays_like_the_code():
    ends = []
    for recorded in (False, True):
        learner, _, played = warmed("attentive-unreal", "steps=200")
        with Recording() as recording:
            learner._learn()
        if recorded:
            learner._learn = recording.replay
        for step, steps in enumerate(played[4:15]):
            learner.observe(steps, 18 * step)
        ends.append(learner.tensors() | learner.readings)
    torch.testing.assert_close(*ends, rtol=0, atol=0)


@pytest.mark.parametrize(("memory", "least", "most"), [(32, 0.95, 1), (0, 0.25, 0.75)])
def test_it_learns_to_remember_across_a_resume_and_cannot_without_the_lstm(memory, least, most, tmp_path):
    run = plan("unreal", "FirstColour-v0", f"network.memory={memory}", "steps=6000")
    stop = Stop(3000)
    assert not trainer.train(run, tmp_path, CPU, watcher=stop, stop=stop.event)
    assert trainer.train(run, tmp_path, CPU, resume=True)
    assert runs.read_checkpoint(tmp_path)[0].step == 6000
    policy = attnpolicy.load(tmp_path / "policy.onnx")
    with open_worlds(run.env, 8) as worlds:
        scores = [s.score for steps in rollout(policy, worlds, map(Game, range(100, 200))) for s in steps if s.last]
    assert least <= np.mean(scores) <= most and bool(policy.spec.state_size) == bool(memory)


@pytest.mark.parametrize("front_end", ["foveation", "mask"])
def test_the_export_is_deterministic_and_carries_its_action_and_reward(front_end, tmp_path):
    learner, spec, _ = warmed("unreal", f"network.front_end={front_end}")
    assert export_network(learner.played, spec, learner.replay.spread(16), tmp_path / "p.onnx") < 1e-4
    assert not any("Random" in node.op_type for node in onnx.load(tmp_path / "p.onnx").graph.node)
    policy = attnpolicy.load(tmp_path / "p.onnx")
    plain, rewarded = policy.episode(), policy.episode()
    first, other = plain.act(noise(0), saliency="attention"), rewarded.act(noise(0), reward=1)
    assert plain.state[64:].tolist() == np.eye(3)[first.action].tolist() and first.saliency.std() > 0
    assert not np.array_equal(first.values, other.values)
    assert not np.array_equal(first.values, plain.act(noise(0)).values)
    assert np.array_equal(first.values, policy.episode().act(noise(0)).values)


def test_shaping_changes_the_training_games_alone(tmp_path):
    run = plan("unreal", "Cue-v0", "steps=200", "shaping.prize=50", "evaluation_games=2")
    scores = []
    watcher = Stop(200)
    watcher.advance = lambda step, score: scores.append(score)
    trainer.train(run, tmp_path, CPU, watcher=watcher)
    progress = runs.read_checkpoint(tmp_path)[0]
    assert scores[-1] > 50 and max(progress.evaluations[-1].scores) <= 10 and progress.spec.env.options == {}
    assert "--set shaping.prize=50" in progress.spec.provenance.command


def test_half_precision_storage_halves_the_file_and_barely_moves_the_values(tmp_path):
    trainer.train(plan("unreal", "Cue-v0", "steps=48", "network.memory=256", "evaluation_games=0"), tmp_path, CPU)
    export_run(tmp_path, tmp_path / "half.onnx", half=True)
    files = tmp_path / "policy.onnx", tmp_path / "half.onnx"
    episodes = [attnpolicy.load(file).episode() for file in files]
    for seed in range(5):
        assert np.allclose(*(episode.act(noise(seed)).values for episode in episodes), atol=1e-4)
    assert files[1].stat().st_size < 0.6 * files[0].stat().st_size
