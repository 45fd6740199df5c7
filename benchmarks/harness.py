"""Steps a second of the robustness test on Pong, beside Stable-Baselines3 and the bare emulator.

The peer needs `pip install stable-baselines3 scikit-image`. Everything is timed in one run, in turns.
"""

import argparse
import resource
import subprocess
import sys
import time
import warnings
from collections import defaultdict
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import gymnasium
import numpy as np
from ale_py.vector_env import AtariVectorEnv

from attnpolicy.robustness.harness import run_suite
from attnpolicy.robustness.suites import Suite


def ours(suite, episodes, max_steps):
    """The whole call, with loading, resets and clips. Steps on clean frames for comparison do not count."""
    steps, began = [0], time.perf_counter()

    def count(batch):
        steps[0] += sum(not step.last for step in batch)

    run_suite("pong", suite, episodes=episodes, max_steps=max_steps, cases=0, watch=count)
    return steps[0] / (time.perf_counter() - began)


def bare(steps, **frames):
    """The vector environment alone: no policy, no start-up and no seeded resets."""
    env = AtariVectorEnv("pong", 16, repeat_action_probability=0.25, **frames)
    env.reset(seed=0)
    actions = np.random.default_rng(0).integers(6, size=(steps // 16, 16))
    began = time.perf_counter()
    for row in actions:
        env.step(row)
    return actions.size / (time.perf_counter() - began)


def sb3(suite, steps, envs=8):
    """`evaluate_policy` on 8 environments, from its first step. In `paper`, a quarter of them have each condition."""
    import torch
    from skimage import color, util
    from stable_baselines3 import DQN
    from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv, WarpFrame
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecTransposeImage

    rng = np.random.default_rng(0)

    def noise(frame):
        return util.img_as_ubyte(util.random_noise(frame, var=0.01, rng=rng))

    def tint(frame, hue=None):
        if rng.random() < 0.5:
            return frame
        hsv = color.rgb2hsv(frame)
        hsv[..., 0], hsv[..., 1] = hue or rng.random(), 0.5
        return util.img_as_ubyte(color.hsv2rgb(hsv))

    def make(change):
        env = MaxAndSkipEnv(gymnasium.make("PongNoFrameskip-v4", max_episode_steps=4 * (steps // envs)))
        return WarpFrame(gymnasium.wrappers.TransformObservation(env, change, None) if change else env)

    changes = cycle({"paper": [None, noise, partial(tint, hue=0.25), tint], "clean": [None]}[suite])
    env = VecTransposeImage(VecFrameStack(DummyVecEnv([partial(make, next(changes)) for _ in range(envs)]), 4))
    torch.set_num_threads(1)
    times = []
    model = DQN("CnnPolicy", env, buffer_size=envs, device="cpu")
    evaluate_policy(model, env, envs, callback=lambda *_: times.append(time.perf_counter()), warn=False)
    return (len(times) - envs) / (times[-1] - times[0])


def memory(episodes):
    """The peak of a fresh process, in MB."""
    code = f"from attnpolicy.robustness.harness import run_suite; run_suite('pong', episodes={episodes}, max_steps=130)"
    subprocess.run([sys.executable, "-c", code], check=True)
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def plugin(runs=15):
    """What the plugin adds to a pytest run of one empty test, in ms: the fastest runs with and without it."""
    seconds = defaultdict(list)
    with TemporaryDirectory() as folder:
        Path(folder, "test_nothing.py").write_text("def test_nothing(): pass")
        for flags in [(), ("-p", "no:attnpolicy")] * runs:
            began = time.perf_counter()
            subprocess.run([sys.executable, "-m", "pytest", *flags], cwd=folder, check=True, capture_output=True)
            seconds[bool(flags)].append(time.perf_counter() - began)
    return 1000 * (min(seconds[False]) - min(seconds[True]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--episodes", type=int, default=25)
    parser.add_argument("--max-steps", type=int, help="by default, whole games")
    parser.add_argument("--memory", type=int, nargs="+", metavar="EPISODES", help="measure only the peak at each")
    parser.add_argument("--plugin", action="store_true", help="measure only the pytest plugin's cost")
    options = parser.parse_args()
    if options.plugin:
        print(f"The plugin adds {plugin():.0f} ms, target 50")
        return
    if options.memory:
        for episodes in sorted(options.memory):
            print(f"{episodes} episodes a condition: {memory(episodes):.0f} MB")
        return
    warnings.simplefilter("ignore")
    raw = {"grayscale": False, "img_height": 210, "img_width": 160, "stack_num": 1}
    contestants = {
        "attnpolicy, paper": partial(ours, "paper", options.episodes, options.max_steps),
        "attnpolicy, clean": partial(ours, Suite("clean", ()), 2 * options.episodes, options.max_steps),
        "SB3, paper": partial(sb3, "paper", 640),
        "SB3, clean": partial(sb3, "clean", 2000),
        "bare, raw frames": partial(bare, 8000, **raw),
        "bare, 84x84 grey": partial(bare, 8000),
    }
    rates = defaultdict(list)
    for _ in range(options.rounds):
        for name, measure in contestants.items():
            rates[name].append(measure())
    rate = {name: median(values) for name, values in rates.items()}
    for name, values in rates.items():
        print(f"{name:<20}{rate[name]:7,.0f} steps/s ({min(values):,.0f} to {max(values):,.0f})")
    rate["bare"] = max(rate["bare, raw frames"], rate["bare, 84x84 grey"])
    for mine, theirs, target in (
        ("attnpolicy, paper", "SB3, paper", 10),
        ("attnpolicy, clean", "SB3, clean", 2),
        ("attnpolicy, paper", "SB3, clean", 2),
        ("attnpolicy, paper", "bare", 0.6),
    ):
        ratio = rate[mine] / rate[theirs]
        print(f"{mine} / {theirs}: {ratio:.2f}, target {target}: {'met' if ratio >= target else 'MISSED'}")


if __name__ == "__main__":
    main()
