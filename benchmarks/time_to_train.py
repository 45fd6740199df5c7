"""Time `attnpolicy train quick` on Pong from start to exit, then score each policy file over 30 games.

Run it on an otherwise idle machine. Arguments that it does not know go to `attnpolicy train`.
"""

import argparse
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory

import attnpolicy
from attnpolicy.envs import choose, open_worlds
from attnpolicy.rollout import WORLDS, Game, rollout

SEEDS = range(1000, 1030)  # not the games that training evaluates on


def score(path, sticky_actions):
    policy = attnpolicy.load(path)
    with open_worlds(choose(policy.spec, sticky_actions=sticky_actions), WORLDS) as worlds:
        played = rollout(policy, worlds, [Game(seed) for seed in SEEDS])
        return fmean(step.score for steps in played for step in steps if step.last)


def sb3_rate():
    """Steps a second of Stable-Baselines3's DQN while it learns, with its own Atari settings and 8 environments."""
    from stable_baselines3 import DQN
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    env = VecFrameStack(make_atari_env("PongNoFrameskip-v4", n_envs=8), 4)
    # Two updates of 32 for each 8 steps: the one in four of its single-environment default.
    agent = DQN("CnnPolicy", env, buffer_size=10_000, learning_starts=200, train_freq=1, gradient_steps=2).learn(400)
    began = time.perf_counter()
    agent.learn(3000, reset_num_timesteps=False)
    return 3000 / (time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options, extra = parser.parse_known_args()
    print("| Seed | Wall time, s | Steps a second | Score without sticky actions |\n| --- | --- | --- | --- |")
    rows = []
    for seed in options.seeds:
        with TemporaryDirectory() as folder:
            command = ["train", "quick", "--env", "ALE/Pong-v5", "--out", folder, "--seed", str(seed), *extra]
            began = time.perf_counter()
            subprocess.run([sys.executable, "-m", "attnpolicy", *command], check=True, stdout=sys.stderr)
            seconds, path = time.perf_counter() - began, Path(folder, "policy.onnx")
            rows.append((seconds, attnpolicy.load(path).spec.provenance.steps / seconds, score(path, 0)))
        print("| {} | {:.0f} | {:.0f} | {:+.1f} |".format(seed, *rows[-1]), flush=True)
    print("| median | {:.0f} | {:.0f} | {:+.1f} |".format(*map(median, zip(*rows, strict=True))))
    if find_spec("stable_baselines3"):
        print(f"\nStable-Baselines3's DQN: {sb3_rate():.0f} steps a second")


if __name__ == "__main__":
    main()
