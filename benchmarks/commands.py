"""Every command from start to exit; then `test` with each agent and interface, and at ten times its size."""

import argparse
import json
import shlex
import subprocess
import sys
import time
from contextlib import chdir
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import cv2
from tables import header, row

from attnpolicy.agents import shipped
from attnpolicy.commands import served
from attnpolicy.recordings import open_recording
from attnpolicy.robustness.harness import run_suite
from attnpolicy.robustness.perturbations import CATALOGUE

SHORT = "--max-steps 200 --cases 0"
QUICK = [
    "--help",
    "inspect pong",
    "recipes",
    "perturbations",
    "sweep atari-100k --dry-run",
]
COMMANDS = [  # later ones read what earlier ones wrote
    "play pong --max-steps 1000",
    "play pong --max-steps 1000 --video pong.webm",
    "play pong --max-steps 1000 --record pong.npz",
    "test pong --frames pong.npz",
    "test pong --frames 1080p.mp4",
    "test pong --frames pong.npz --perturb shift --find-limit",
    "test pong --perturb shift --episodes 8 --max-steps 300 --out shift",
    "replay CASE",
    "compare shift shift",
    "explain pong --steps 300",
    "explain pong --frames 1080p.mp4",
    "perturbations --sheet sheet.png",
    "train quick --env ALE/Pong-v5 --out run --steps 6400 --set evaluation_games=0",
    "export run -o run.onnx",
    "import ppo.zip --env ALE/Pong-v5 -o ppo.onnx",
]
# A small process in between, since a child's peak memory starts at its parent's.
METER = """
import resource, subprocess, sys, time
began = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status not in (0, 1, 3))
"""
SB3 = """
from stable_baselines3 import PPO
from stable_baselines3.common import env_util, vec_env
PPO("CnnPolicy", vec_env.VecFrameStack(env_util.make_atari_env("ale_py:PongNoFrameskip-v4"), 4)).save("ppo")
"""


def attnpolicy(line):
    """Run the command line, and return its seconds and its peak memory in MB."""
    command = [sys.executable, "-c", METER, sys.executable, "-m", "attnpolicy", *shlex.split(line)]
    seconds, peak = map(float, subprocess.check_output(command).split())
    return seconds, peak / (2**20 if sys.platform == "darwin" else 2**10)


def write_video(path, recording, size, count):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 30, size)
    while count:
        for frame, _ in zip(open_recording(recording).frames(), range(count), strict=False):
            writer.write(cv2.resize(frame[..., ::-1], size))
            count -= 1
    writer.release()


def commands():
    subprocess.run([sys.executable, "-c", SB3], check=True, capture_output=True)
    header("Command", "Seconds", "Peak MB")
    for line in QUICK + COMMANDS:
        if "1080p.mp4" in line and not Path("1080p.mp4").exists():
            write_video("1080p.mp4", "pong.npz", (1920, 1080), 300)
        whole = line.replace("CASE", str(next(Path("shift").glob("cases/*"), "")))
        seconds, peak = map(median, zip(*(attnpolicy(whole) for _ in range(5 if line in QUICK else 1)), strict=True))
        row(f"`{line}`", f"{seconds:.2f}" if seconds < 2 else f"{seconds:.1f}", f"{peak:.0f}")


def agents():
    header("`paper`, 8 games of 200 steps: seconds", "Library", "Command line", "Over gRPC")
    for name in sorted(shipped()):
        with served(name) as address:
            seconds = []
            for source in (name, address):
                began = time.perf_counter()
                run_suite(source, episodes=8, max_steps=200, cases=0)
                seconds.append(time.perf_counter() - began)
        seconds.insert(1, attnpolicy(f"test {name} --episodes 8 {SHORT}")[0])
        row(f"`{name}`", *(f"{each:.1f}" for each in seconds))


def scale():
    """Steps leave out random play's, which a report does not count."""
    attnpolicy("play pong --max-steps 1000 --record long.npz")
    three, thirty = (" ".join(f"--perturb {name}" for name in list(CATALOGUE)[:30:step]) for step in (10, 1))
    loads = {
        "25 episodes, 3 conditions": f"{three} --episodes 25 {SHORT}",
        "250 episodes": f"{three} --episodes 250 {SHORT}",
        "30 conditions": f"{thirty} --episodes 25 {SHORT}",
        "A recording, 3 conditions": f"{three} --frames long.npz --cases 0",
        "A recording, 30 conditions": f"{thirty} --frames long.npz --cases 0",
    }
    header("`test pong`", "Seconds", "Steps a second", "Peak MB", "Page, MB")
    for name, options in loads.items():
        seconds, peak = attnpolicy(f"test pong {options} --out scale")
        conditions = json.loads(Path("scale/report.json").read_text())["conditions"]
        steps = sum(each["frames"] or sum(each["steps"]) for each in conditions)
        page = Path("scale/report.html").stat().st_size / 1e6
        row(name, f"{seconds:.1f}", f"{steps / seconds:,.0f}", f"{peak:.0f}", f"{page:.1f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (commands, agents, scale)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    with TemporaryDirectory() as folder, chdir(folder):
        for name in parser.parse_args().only:
            parts[name]()
