"""Testing on a recording: perturbed decisions a second on Atari frames, and peak memory on 720p video."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import cv2

from attnpolicy.recordings import open_recording
from attnpolicy.robustness.harness import run_suite

TARGET_RATE, TARGET_MB = 3000, 500


def attnpolicy(*arguments):
    """Run the command line, and return its peak memory in MB."""
    process = subprocess.Popen([sys.executable, "-m", "attnpolicy", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in (0, 1, 3):
        sys.exit(process.returncode)
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def speed(recording, **conditions):
    """The whole call, with loading, decoding and the clean decisions, which do not count."""
    began = time.perf_counter()
    report = run_suite("pong", frames=recording, cases=0, **conditions)
    return sum(condition.frames for condition in report.conditions[1:]) / (time.perf_counter() - began)


def write_720p(path, recording, count):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 30, (1280, 720))
    while count:
        for frame, _ in zip(open_recording(recording).frames(), range(count), strict=False):
            writer.write(cv2.resize(frame[..., ::-1], (1280, 720)))
            count -= 1
    writer.release()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, nargs="*", default=[20, 200], help="of 720p video; an hour is 3600")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        recording, video = Path(scratch, "pong.npz"), Path(scratch, "720p.mp4")
        attnpolicy("play", "pong", "--max-steps", 2999, "--sticky-actions", 0.25, "--record", recording)
        for conditions in ({"suite": "paper"}, {"suite": "camera"}, {"perturb": "gaussian_noise=0.1"}):
            if rates := [speed(recording, **conditions) for _ in range(options.rounds)]:
                verdict = "met" if median(rates) >= TARGET_RATE else "MISSED"
                print(f"{conditions}: {median(rates):,.0f} perturbed decisions/s, target {TARGET_RATE:,}: {verdict}")
        for seconds in options.seconds:
            write_720p(video, recording, 30 * seconds)
            began = time.perf_counter()
            peak = attnpolicy("test", "pong", "--frames", video, "--out", scratch)
            rate, verdict = 30 * seconds / (time.perf_counter() - began), "met" if peak < TARGET_MB else "MISSED"
            print(f"{seconds} s of 720p, paper: {rate:.0f} frames/s, {peak:.0f} MB, target {TARGET_MB}: {verdict}")


if __name__ == "__main__":
    main()
