"""Steps a second in HealthGathering while learning: `unreal` beside sb3-contrib's RecurrentPPO.

Both have UNREAL's convolutions, 256 units and one shared LSTM of 256, on 84 by 84 RGB frames from 8 environments.
Both make one pass, in one batch, over each 20 steps. RecurrentPPO's own default of 10 passes would be slower.
It is tried in several set-ups, and its best counts. Run it on an otherwise idle machine.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from train_speed import time_training

ENV, WORLDS, ROLLOUT, SETTLE = "VizdoomHealthGathering-v1", 8, 20, 480
TASKS_OFF = ["pixel_control=0", "value_replay=0", "reward_prediction=0"]
OURS = {
    "unreal, tasks off": ("unreal", TASKS_OFF),
    "unreal": ("unreal", []),
    "attentive-unreal": ("attentive-unreal", []),
}
PEERS = {
    "RecurrentPPO, one process": ("DummyVecEnv", None),
    "RecurrentPPO, one process, one thread": ("DummyVecEnv", 1),
    "RecurrentPPO, subprocesses, one thread": ("SubprocVecEnv", 1),
}


def make_env():
    import gymnasium
    import vizdoom.gymnasium_wrapper  # noqa: F401 (it registers the scenarios)
    from gymnasium.wrappers import ResizeObservation, TransformObservation

    from attnpolicy.envs import describe

    env = gymnasium.make(ENV, disable_env_checker=True, **describe(ENV).options)
    env = TransformObservation(env, lambda seen: seen["screen"], env.observation_space["screen"])
    return ResizeObservation(env, (84, 84))


def peer(kind, threads, steps):
    import torch
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common import vec_env
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
    from torch import nn

    class Encoder(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 256)
            convolutions = nn.Conv2d(3, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU()
            self.layers = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(2592, 256), nn.ReLU())

        def forward(self, observations):
            return self.layers(observations)

    torch.set_num_threads(threads or torch.get_num_threads())
    network = {"features_extractor_class": Encoder, "net_arch": [], "shared_lstm": True, "enable_critic_lstm": False}
    network["optimizer_kwargs"] = {"fused": True}
    env = getattr(vec_env, kind)([make_env] * WORLDS)
    agent = RecurrentPPO(
        "CnnLstmPolicy", env, n_steps=ROLLOUT, batch_size=WORLDS * ROLLOUT, n_epochs=1, policy_kwargs=network
    ).learn(SETTLE)
    began = time.perf_counter()
    agent.learn(steps, reset_num_timesteps=False)
    rate = steps / (time.perf_counter() - began)
    env.close()
    return rate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--setups", nargs="+", default=[*OURS, *PEERS])
    parser.add_argument("--one", help="Time this set-up here. Each gets a process of its own.")
    options = parser.parse_args()
    if options.one in OURS:
        recipe, settings = OURS[options.one]
        print(time_training(recipe, ENV, settings, SETTLE, options.steps))
    elif options.one:
        print(peer(*PEERS[options.one], options.steps))
    else:
        import sb3_contrib  # noqa: F401 (without it, fail before timing anything)

        print("| Learner | Steps a second |\n| --- | --- |")
        for setup in options.setups:
            with TemporaryDirectory() as folder:  # ViZDoom leaves files where the peer runs
                command = [sys.executable, Path(__file__).resolve(), "--steps", str(options.steps), "--one", setup]
                rate = float(subprocess.check_output(command, cwd=folder).split()[-1])
            print(f"| {setup} | {rate:.0f} |", flush=True)


if __name__ == "__main__":
    main()
