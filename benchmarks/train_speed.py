"""Steps a second on Pong while learning: `dqn` beside Stable-Baselines3's DQN.

Both have the Nature CNN, 84 by 84 stacks of four, Adam, clipped gradients and one update of 32 for each four steps.
Stable-Baselines3 is tried in several set-ups, and its best counts. Run it on an otherwise idle machine.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event

WARM_UP, SETTLE = 640, 256  # steps before the first update, and then before the clock starts
SETUPS = ["attnpolicy:32:all", "sb3:8:all", "sb3:32:all", "sb3:8:1"]  # library, environments, PyTorch threads


def time_training(recipe, env, settings, settle, steps, device="cpu"):
    """A recipe's steps a second, over `steps` steps after the first `settle`."""
    from attnpolicy.training import cli

    cli.prepare()
    from attnpolicy.envs import describe
    from attnpolicy.training import devices, recipes, trainer

    class Clock(trainer.Watcher):
        began = None

        def advance(self, step, score):
            if self.began is None and step >= settle:
                self.began = step, time.perf_counter()
            elif self.began and step >= self.began[0] + steps:
                self.rate = (step - self.began[0]) / (time.perf_counter() - self.began[1])
                stop.set()

    plan, clock, stop = recipes.assign(recipes.make_plan(recipe, describe(env)), settings), Clock(), Event()
    with TemporaryDirectory() as folder:
        trainer.train(plan, Path(folder), devices.choose_device(device), watcher=clock, stop=stop)
    return clock.rate


def ours(worlds, steps, device):
    settings = [f"worlds={worlds}", f"updates={worlds // 4}", f"warm_up={WARM_UP}", "replay=20000", "explore_steps=1"]
    return time_training("dqn", "PongNoFrameskip-v4", settings, WARM_UP + SETTLE, steps, device)


def sb3(worlds, steps, device):
    import ale_py  # noqa: F401 (it registers the games)
    from stable_baselines3 import DQN
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack

    kind = SubprocVecEnv if device == "cuda" else DummyVecEnv
    env = VecFrameStack(make_atari_env("ale_py:PongNoFrameskip-v4", n_envs=worlds, vec_env_cls=kind), 4)
    agent = DQN(
        "CnnPolicy",
        env,
        buffer_size=20_000,
        learning_starts=WARM_UP,
        train_freq=1,
        gradient_steps=worlds // 4,
        exploration_initial_eps=0.05,
        policy_kwargs={"optimizer_kwargs": {"fused": True}},
        device=device,
    ).learn(WARM_UP + SETTLE)
    began = time.perf_counter()
    agent.learn(steps, reset_num_timesteps=False)
    return steps / (time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=960)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--setups", nargs="+", default=SETUPS)
    parser.add_argument("--one", help="Time this set-up here. Each gets a process of its own.")
    options = parser.parse_args()
    if options.one:
        import torch

        library, worlds, threads = options.one.split(":")
        if threads != "all":
            torch.set_num_threads(int(threads))
        print({"attnpolicy": ours, "sb3": sb3}[library](int(worlds), options.steps, options.device))
        return
    print("| Library | Environments | PyTorch threads | Steps a second |\n| --- | --- | --- | --- |")
    for setup in options.setups:
        rate = float(subprocess.check_output([sys.executable, *sys.argv, "--one", setup]))
        print("| {} | {} | {} | {:.0f} |".format(*setup.split(":"), rate), flush=True)


if __name__ == "__main__":
    main()
