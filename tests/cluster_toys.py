"""A quick environment that can be made to stall, jobs with known ends, and a Dask cluster on loopback."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

from attnpolicy.errors import InputError
from attnpolicy.jobs.job import Errand, Job, Message


def stall_once(marker):
    """The first job to get here writes its own process id and its parent's, and waits to be killed."""
    if os.environ.get("ATTNPOLICY_IN_JOB"):
        try:
            with Path(marker).open("x") as file:
                file.write(f"{os.getpid()} {os.getppid()}\n")
        except FileExistsError:
            return
        for _ in range(1200):
            time.sleep(0.1)


def until(condition):
    for _ in range(2400):
        if found := condition():
            return found
        time.sleep(0.05)
    raise TimeoutError


def stalled(marker):
    return [int(word) for word in until(lambda: marker.exists() and marker.read_text().split())]


class Lamps(gymnasium.Env):
    """One of three faint lamps is lit, and naming it earns 1. Its seeds are noted in the folder `LAMPS` names."""

    observation_space, action_space = spaces.Box(0, 255, (24, 24, 3), np.uint8), spaces.Discrete(3)

    def __init__(self, level=12, stall_at_seed=None, stall_at_step=None):
        self.level, self.stall_at_seed, self.stall_at_step, self.total = level, stall_at_seed, stall_at_step, 0
        self.folder = Path(os.environ.get("LAMPS", ""))

    def _draw(self):
        self.lit, screen = self.np_random.integers(3), np.zeros((24, 24, 3), np.uint8)
        screen[8:16, 8 * self.lit : 8 * self.lit + 8] = self.level
        return screen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.stall_at_seed is not None and os.environ.get("ATTNPOLICY_IN_JOB"):
            with (self.folder / "seeds").open("a") as file:
                file.write(f"{seed}\n")
            if seed == self.stall_at_seed:
                stall_once(self.folder / "stalled")
        self.left = self.np_random.integers(5, 15)
        return self._draw(), {}

    def step(self, action):
        reward, self.left, self.total = float(action == self.lit), self.left - 1, self.total + 1
        if self.total == self.stall_at_step:
            stall_once(self.folder / "stalled")
        return self._draw(), reward, not self.left, False, {}


gymnasium.register("Lamps-v0", Lamps, disable_env_checker=True)


def brightest(frame):
    return int(frame[..., 0].reshape(len(frame), 3, -1).sum(axis=(0, 2)).argmax())


def speckled(frame, rng, strength=0.2):
    return np.where(rng.random((*frame.shape[:2], 1)) < strength, np.uint8(60), frame)


class Said(Message):
    text: str


class Deed(Job):
    kind: str
    marker: str = ""

    def work(self, scratch, send):
        print("A user's code may print.")
        send(Said(text=os.environ.get("CUDA_VISIBLE_DEVICES", "") if self.kind == "gpu" else str(scratch)))
        if self.kind == "gpu":  # wait for the others, so that all hold their GPUs at once
            Path(self.marker, str(os.getpid())).touch()
            until(lambda: len(list(Path(self.marker).iterdir())) >= 3)
        if self.kind == "stall":
            stall_once(self.marker)
        if self.kind == "crash":
            os._exit(7)
        if self.kind in ("refuse", "fail"):
            raise (InputError if self.kind == "refuse" else KeyError)("first line\nsecond line")


class Asking(Errand):
    def __init__(self, kind, marker=""):
        self.deed, self.heard = Deed(kind=kind, marker=str(marker)), []

    def job(self):
        return self.deed

    def hear(self, message):
        self.heard.append(Said.model_validate_json(message).text)


@contextmanager
def dask_cluster(folder, *workers):
    """A scheduler, and a worker process for each tuple of options. They work in `folder`, far from the tests' code."""
    loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    file, variables = folder / "scheduler.json", os.environ | {"LAMPS": str(folder)}
    with ExitStack() as stack:

        def start(*words):
            command = [sys.executable, "-m", "dask", *words, *loopback, "--scheduler-file", file]
            log = stack.enter_context((folder / "dask.log").open("a"))
            process = stack.enter_context(subprocess.Popen(command, cwd=folder, env=variables, stdout=log, stderr=log))
            stack.callback(process.kill)
            return process

        scheduler = start("scheduler", "--port", "0")
        started = [start("worker", "--no-nanny", "--local-directory", folder, *options) for options in workers]
        until(lambda: (folder / "dask.log").read_text().count("Registered to") == len(workers) and file.exists())
        yield str(file), {process.pid: process for process in started}, scheduler
