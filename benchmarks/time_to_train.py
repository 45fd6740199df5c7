"""Time `attnpolicy train` from start to exit, then score each policy file over 30 games.

Run it on an otherwise idle machine. Arguments that it does not know go to `attnpolicy train`.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory

import attnpolicy
from attnpolicy.envs import choose, open_worlds
from attnpolicy.rollout import WORLDS, scores

SEEDS = range(1000, 1030)  # not the games that training evaluates on


def score(path, sticky_actions):
    policy = attnpolicy.load(path)
    with open_worlds(choose(policy.spec, sticky_actions=sticky_actions), WORLDS) as worlds:
        return fmean(scores(policy, worlds, SEEDS))


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--recipe", default="quick")
    parser.add_argument("--env", default="ALE/Pong-v5")
    options, extra = parser.parse_known_args()
    print("| Seed | Wall time, s | Steps a second | Score without sticky actions |\n| --- | --- | --- | --- |")
    rows = []
    for seed in options.seeds:
        with TemporaryDirectory() as folder:
            command = ["train", options.recipe, "--env", options.env, "--out", folder, "--seed", str(seed), *extra]
            began = time.perf_counter()
            subprocess.run([sys.executable, "-m", "attnpolicy", *command], check=True, stdout=sys.stderr)
            seconds, path = time.perf_counter() - began, Path(folder, "policy.onnx")
            rows.append((seconds, attnpolicy.load(path).spec.provenance.steps / seconds, score(path, 0)))
        print("| {} | {:.0f} | {:.0f} | {:+.1f} |".format(seed, *rows[-1]), flush=True)
    print("| median | {:.0f} | {:.0f} | {:+.1f} |".format(*map(median, zip(*rows, strict=True))))


if __name__ == "__main__":
    main()
