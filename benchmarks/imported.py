"""An imported policy's speed beside its original's, on one core: a Nature DQN, exported with its batch fixed at 1.

python benchmarks/imported.py
"""

import statistics
import time
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import nn

import attnpolicy
from attnpolicy.importing import import_file
from attnpolicy.sessions import open_session

ROUNDS = 100


class MixesRows(nn.Module):
    """A mean over the whole batch, as dueling heads are often written. It makes the import loop over rows."""

    def forward(self, values):
        return values - values.mean()


def export(path, last):
    layers = []
    for before, after, size, stride in ((4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)):
        layers += [nn.Conv2d(before, after, size, stride), nn.ReLU()]
    network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 6), last).eval()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, (torch.zeros(1, 4, 84, 84),), path, input_names=["obs"], dynamo=False)
    return path


def main():
    with TemporaryDirectory() as name:
        plain, mixing = export(Path(name, "plain.onnx"), nn.Identity()), export(Path(name, "mixing.onnx"), MixesRows())
        session = open_session(plain.read_bytes(), plain.name)
        runs = {"Original, row by row": lambda x: [session.run(None, {"obs": r[None] / np.float32(255)}) for r in x]}
        for title, path in (("Imported", plain), ("Imported, looping over rows", mixing)):
            runs[title] = attnpolicy.load(import_file(path, Path(name, "ours.onnx"), pixel_range=1).path).model.run
    print("Microseconds a frame, from uint8 stacks to values")
    for batch in (1, 16):
        stacks = np.random.default_rng(0).integers(256, size=(batch, 4, 84, 84), dtype=np.uint8)
        times = {title: [] for title in runs}
        for _ in range(10):  # in turns, so that a busy moment costs all alike
            for title, run in runs.items():
                for _ in range(ROUNDS // batch):
                    began = time.perf_counter()
                    run(stacks)
                    times[title].append(time.perf_counter() - began)
        for title, seconds in times.items():
            print(f"Batch {batch:<3}{title:<30}{statistics.median(seconds) / batch * 1e6:6.0f}")


if __name__ == "__main__":
    main()
