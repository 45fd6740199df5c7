"""The shipped agents: their scores under the suite `paper`, and how far their maps can be trusted."""

import argparse
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from tables import header, row

import attnpolicy
from attnpolicy.agents import shipped
from attnpolicy.envs import choose, open_worlds
from attnpolicy.explain.run import explain, played
from attnpolicy.robustness.harness import run_suite


def scores(policy, episodes, max_steps):
    report = run_suite(policy, "paper", episodes=episodes, max_steps=max_steps, cases=0)
    for each in report.conditions:
        retention = "" if each.retention is None else f"{each.retention:.0%}"
        interval = "{:.0%} to {:.0%}".format(*each.interval) if each.interval and each.name != "clean" else ""
        row(f"`{policy.name}`", f"`{each.name}`", f"{fmean(each.returns):+.1f}", retention, interval)
    row(f"`{policy.name}`", "Random play", f"{fmean(report.random_returns):+.1f}", "", "")


def trust(policy, steps):
    with open_worlds(choose(policy.spec), 1) as [world], TemporaryDirectory() as folder:
        maps = explain(policy, played(policy, world, 0), Path(folder), steps=steps).maps
    for each in maps:
        areas = (" / ".join(f"{area:z.2f}" for area in test.area.values()) for test in (each.deletion, each.insertion))
        same = "" if each.random_head is None else f"{each.random_head:z.2f}"
        row(f"`{policy.name}`", each.kind, each.verdict or "baseline", *areas, same, f"{each.kept:.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agents", nargs="*", default=sorted(shipped()))
    parser.add_argument("--episodes", type=int, default=30)
    parser.add_argument("--max-steps", type=int, help="by default, whole games")
    parser.add_argument("--frames", type=int, default=300, help="to explain")
    arguments = parser.parse_args()
    policies = [attnpolicy.load(name) for name in arguments.agents]
    header("Agent", f"{arguments.episodes} games", "Mean score", "Retention", "95% interval")
    for policy in policies:
        scores(policy, arguments.episodes, arguments.max_steps)
    header("Agent", "Map", "Verdict", "Deletion", "Insertion", "Like a random head's", "Kept")
    for policy in policies:
        trust(policy, arguments.frames)
