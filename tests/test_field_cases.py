"""Faults that users of other tools have reported, where no module's own tests rule them out."""

import re
from itertools import islice

import gymnasium
import numpy as np
import pytest
from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv, WarpFrame
from toys import CUE_SPEC, Cue, Recorder

from attnpolicy.envs import describe, open_worlds
from attnpolicy.local import LocalPolicy
from attnpolicy.robustness.harness import run_suite
from attnpolicy.robustness.suites import Suite
from attnpolicy.rollout import Game, rollout
from attnpolicy.spec import FrameSpec
from attnpolicy.training.networks import NoisyLinear
from attnpolicy.training.recipes import RECIPES

CLEAN_ONLY = Suite("none", ())


class Lives(Cue):
    def step(self, action):
        frame = super().step(action)[0]
        return frame, (4, 7, 10)[self.steps - 1], self.steps == 3, False, {"lives": 3 - self.steps}


gymnasium.register("Lives-v0", Lives, disable_env_checker=True)


def test_three_lives_are_reported_as_one_unclipped_episode():
    report = run_suite(LocalPolicy("cue", Recorder()), CLEAN_ONLY, env="Lives-v0", episodes=1)
    assert report.conditions[0].returns == (21,)


@pytest.mark.parametrize(("auto_fire", "said"), [(False, "Never pressed"), (True, "Pressed automatically")])
def test_breakouts_report_says_who_fired_and_what_was_cut_off_and_has_clips_for_browsers(tmp_path, auto_fire, said):
    env = describe("ALE/Breakout-v5").changed(max_steps=250)
    env = env.changed(atari=env.atari.changed(auto_fire=auto_fire))
    idle = LocalPolicy("idle", Recorder(CUE_SPEC.changed(actions=("NOOP",))))
    report = run_suite(idle, CLEAN_ONLY, env=env, episodes=1, out=tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert said in page and report.conditions[0].truncated == (not auto_fire,)
    assert ("1 of 1 episodes were truncated" in page) != auto_fire
    assert set(re.findall(r'src="data:([\w/]+)', page)) == {"image/gif"}


def test_atari_frames_are_those_of_sb3s_wrappers():
    """The maximum of the last two screens, then grey, then an area resize."""
    env = describe("PongNoFrameskip-v4")
    spec = CUE_SPEC.changed(frames=FrameSpec(height=84, width=84, stack=1), actions=("NOOP", "RIGHT", "LEFT"))
    with (
        open_worlds(env.changed(atari=env.atari.changed(noop_max=0)), 1) as worlds,
        WarpFrame(MaxAndSkipEnv(gymnasium.make(env.id))) as theirs,
    ):
        frame = theirs.reset(seed=0)[0]
        for [step] in islice(rollout(LocalPolicy("", Recorder(spec)), worlds, [Game(0, epsilon=1)]), 100):
            assert np.array_equal(step.observation[0], frame[..., 0]), step.index
            frame = theirs.step((0, 2, 3)[step.action])[0]


def test_a_noisy_layer_with_100_inputs_starts_at_the_papers_sigma():
    layer = NoisyLinear(100, 3, RECIPES["rainbow"].network.noisy)
    assert [*layer.weight_sigma.unique().tolist(), *layer.bias_sigma.unique().tolist()] == pytest.approx([0.05] * 2)


def test_a_server_without_the_gpu_that_it_was_asked_for_does_not_start(cli, cue_file, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "cannot use CUDA" in cli("serve", cue_file, "--device", "cuda", "--listen", "127.0.0.1:0", status=2)
