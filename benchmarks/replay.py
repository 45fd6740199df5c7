"""Testing on a recording: perturbed decisions a second on Atari frames, and peak memory on 720p video."""

import argparse
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from commands import attnpolicy, write_video

from attnpolicy.robustness.harness import run_suite

TARGET_RATE, TARGET_MB = 3000, 500


def speed(recording, **conditions):
    """The whole call, with loading, decoding and the clean decisions, which do not count."""
    began = time.perf_counter()
    report = run_suite("pong", frames=recording, cases=0, **conditions)
    return sum(condition.frames for condition in report.conditions[1:]) / (time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, nargs="*", default=[20, 200], help="of 720p video; an hour is 3600")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        recording, video = Path(scratch, "pong.npz"), Path(scratch, "720p.mp4")
        attnpolicy(f"play pong --max-steps 2999 --sticky-actions 0.25 --record '{recording}'")
        for conditions in ({"suite": "paper"}, {"suite": "camera"}, {"perturb": "gaussian_noise=0.1"}):
            if rates := [speed(recording, **conditions) for _ in range(options.rounds)]:
                verdict = "met" if median(rates) >= TARGET_RATE else "MISSED"
                print(f"{conditions}: {median(rates):,.0f} perturbed decisions/s, target {TARGET_RATE:,}: {verdict}")
        for seconds in options.seconds:
            write_video(video, recording, (1280, 720), 30 * seconds)
            took, peak = attnpolicy(f"test pong --frames '{video}' --out '{scratch}'")
            rate, verdict = 30 * seconds / took, "met" if peak < TARGET_MB else "MISSED"
            print(f"{seconds} s of 720p, paper: {rate:.0f} frames/s, {peak:.0f} MB, target {TARGET_MB}: {verdict}")


if __name__ == "__main__":
    main()
