"""FIC's two-phase task: learn while red blocks the way, and then go on while blue does."""

import argparse
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from threading import Event

import torch

from attnpolicy.envs import describe
from attnpolicy.training import colours, runs, trainer
from attnpolicy.training.devices import tune_process
from attnpolicy.training.learner import load_weights
from attnpolicy.training.networks import QNetwork
from attnpolicy.training.recipes import assign, make_plan

SMALL = [
    *("frames.height=20", "frames.width=20", "frames.colour=rgb", "frames.stack=1", "network.channels=[16,32]"),
    *("network.hidden=64", "network.mask_width=8", "worlds=16", "updates=2", "replay=8000", "warm_up=320"),
    *("explore_steps=2000", "discount=0", "learning_rate=0.002", "evaluation_games=50"),
]
AGENTS = {
    "no mask": ["network.front_end=none"],
    "naive mask": [],
    "with awakening": ["awaken_every=800"],
    "with awakening and the shift": ["awaken_every=800", "network.shift=true"],
}


class Phase(trainer.Watcher):
    """Stops a run just after its evaluation, so that no time goes to export."""

    def __init__(self):
        self.stop = Event()

    def note(self, text):
        self.stop.set()


def run_phase(plan, folder):
    """Return the score, and the mask's mean weight on the blue wall."""
    phase = Phase()
    trainer.train(plan, folder, torch.device("cpu"), watcher=phase, stop=phase.stop)
    progress, tensors = runs.read_checkpoint(folder)
    network = QNetwork(plan.recipe.frames, plan.recipe.network, colours.LANES).requires_grad_(False)
    load_weights(network, plan.recipe.played, tensors)
    maps = network(tensors["samples"])[1]
    blue = 1.0 if maps is None else float(maps[tensors["samples"][:, 2] > 0].mean())
    return fmean(progress.evaluations[-1].scores), blue


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=4800, help="in each phase")
    options = parser.parse_args()
    tune_process()
    base = make_plan("naive", describe(f"{colours.__name__}:Walls-v0"))
    base = assign(base, [*SMALL, f"evaluate_every={options.steps}", f"steps={options.steps + 16}"])
    print("| Agent | Score, red blocks | Weight on blue | Score, blue blocks | Weight on blue |\n" + "| --- " * 5 + "|")
    for name, settings in AGENTS.items():
        rows = []
        for seed in range(options.seeds):
            with TemporaryDirectory() as folder:
                first = assign(base, settings).changed(seed=seed)
                second = assign(first, ["env.options.blocks=blue"]).changed(start_from=f"{folder}/red")
                rows.append((*run_phase(first, Path(folder, "red")), *run_phase(second, Path(folder, "blue"))))
        columns = zip(zip(*rows, strict=True), (".1f", ".2f") * 2, strict=True)
        print(f"| {name}", *(", ".join(format(x, form) for x in c) for c, form in columns), sep=" | ", end=" |\n")


if __name__ == "__main__":
    main()
