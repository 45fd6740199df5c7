"""Seconds for one robustness test in one process, in local workers and on a Dask cluster on loopback.

Everything is timed in one run, in turns, and the returns must be the same. The cluster's own start is not counted.
"""

import argparse
import logging
import time
from statistics import median

from distributed import LocalCluster

from attnpolicy.robustness.harness import run_suite


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", default="pong")
    parser.add_argument("--suite", default="paper")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--episodes", type=int, default=25)
    parser.add_argument("--max-steps", type=int, default=500)
    options = parser.parse_args()
    test = {"episodes": options.episodes, "max_steps": options.max_steps, "cases": 0}
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=options.workers, threads_per_worker=1, silence_logs=logging.ERROR, **loopback) as dask:
        ways = {
            "One process": {},
            f"{options.workers} local workers": {"workers": options.workers},
            f"{options.workers} Dask workers": {"cluster": dask.scheduler_address},
        }
        seconds, returns = {name: [] for name in ways}, set()
        for _ in range(options.rounds):
            for name, way in ways.items():
                began = time.perf_counter()
                report = run_suite(options.policy, options.suite, **test, **way)
                seconds[name].append(time.perf_counter() - began)
                returns.add((report.random_returns, *(condition.returns for condition in report.conditions)))
    print("| Where | Seconds | Range | Speed-up |\n| --- | --- | --- | --- |")
    for name, times in seconds.items():
        speed_up = median(seconds["One process"]) / median(times)
        print(f"| {name} | {median(times):.1f} | {min(times):.1f} to {max(times):.1f} | {speed_up:.2f} |")
    if len(returns) > 1:
        raise SystemExit("The returns DIFFER.")
    print("\nThe returns are the same in every run.")


if __name__ == "__main__":
    main()
