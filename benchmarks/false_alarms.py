"""How often `compare` fails a build that is as good as its baseline, and how often it catches one that is worse."""

import argparse

import numpy as np

from attnpolicy.robustness.compare import ALPHA
from attnpolicy.robustness.compare_statistics import Samples, p_values


def bell(rng, shape):
    return rng.standard_normal(shape)


def collapsing(rng, shape):
    """One episode in ten loses all of a score of 10."""
    return np.where(rng.random(shape) < 0.1, -10, rng.standard_normal(shape))


def mostly_tied(rng, shape):
    return -1.0 * (rng.random(shape) < 0.1)


def alarms(trials, draw=bell, games=1, conditions=4, before=25, after=25, paired=True, spread=1, drop=0.0):
    """The share of trials that fail. Each seed has a luck of its own, and `drop` is taken from one condition."""
    rng, names, failed = np.random.default_rng(1), [str(number) for number in range(conditions)], 0
    for _ in range(trials):
        data = []
        for _ in range(games):
            luck = rng.standard_normal((before, 1))
            old = luck + draw(rng, (before, conditions))
            new = (luck if paired else rng.standard_normal((after, 1))) + spread * draw(rng, (after, conditions))
            new[:, 0] -= drop
            data.append((names, Samples(old, new, paired)))
        each, overall = p_values(data)
        failed += min(p_value for found in (*each, overall) for p_value in found.values()) <= ALPHA
    return failed / trials


CASES = {
    "4 conditions, bell-shaped returns": {},
    "30 conditions": {"conditions": 30},
    "One episode in ten collapses": {"draw": collapsing},
    "Nine returns in ten are tied": {"draw": mostly_tied},
    "8 episodes": {"before": 8, "after": 8},
    "The same mean with three times the spread": {"spread": 3},
    "Other seeds, 25 against 10, three times the spread": {"paired": False, "after": 10, "spread": 3},
    "3 games, 5 runs a side": {"games": 3, "before": 5, "after": 5, "paired": False},
    "A real drop of one standard deviation in 1 of 4 conditions": {"drop": 1},
    "The same drop, on other seeds": {"drop": 1, "paired": False},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    trials = parser.parse_args().trials
    print("| 25 episodes a side, unless stated | Fails |\n| --- | --- |")
    for label, case in CASES.items():
        print(f"| {label} | {alarms(trials, **case):.1%} |", flush=True)
