"""A training run: play, learn, log, evaluate and checkpoint until the steps are done or someone says stop."""

import shlex
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from importlib.metadata import version
from itertools import count
from pathlib import Path
from statistics import fmean
from threading import Event

import numpy as np
import torch
from torch.utils.tensorboard import SummaryWriter

from attnpolicy.envs import World, describe, open_worlds
from attnpolicy.errors import InputError
from attnpolicy.local import LocalPolicy
from attnpolicy.rollout import MAX_SEED, WORLDS, Game, Step, rollout
from attnpolicy.spec import PolicySpec, Provenance

from . import runs
from .actor import Explorer, TorchModel
from .devices import device_name
from .export import export_run
from .networks import QNetwork, noiseless
from .qlearner import QLearner, load_weights
from .recipes import Plan, assignment, make_plan, settings
from .renewal import dormant_shares
from .settings import FRONT_END_SETTINGS

LOG_EVERY = 2_000  # steps
LOOK_EVERY = 10_000  # steps between looks at the dormant units and the mask
SAMPLES = 64  # real stacks kept in a checkpoint, for export to check itself on


class Watcher:
    """Hears how a run is going. The command line's is a progress bar."""

    def note(self, text: str) -> None:
        """Something worth a line."""

    def advance(self, step: int, score: float | None) -> None:
        """`score` is the mean of the latest training games."""


def train(
    plan: Plan,
    folder: Path,
    device: torch.device,
    *,
    resume: bool = False,
    watcher: Watcher | None = None,
    stop: Event | None = None,
) -> bool:
    """Train to the end and write the policy file. If `stop` is set first, save a checkpoint and return False."""
    runs.check_folder(folder, plan, resume)  # before the slow part
    evaluating = min(plan.recipe.evaluation_games, WORLDS)
    with ExitStack() as stack:
        worlds = stack.enter_context(open_worlds(plan.env, plan.recipe.worlds + evaluating))
        torch.manual_seed(plan.seed)
        learner = QLearner(plan.recipe, len(worlds[0].actions), device)
        fresh = not (folder / runs.CHECKPOINT).exists()
        parent = _inherit(learner, Path(plan.start_from), worlds[0]) if plan.start_from and fresh else None
        stack.enter_context(runs.claim(folder, plan, resume))
        with closing(
            _Run(plan, folder, learner, parent, worlds, watcher or Watcher(), (stop or Event()).is_set)
        ) as run:
            finished = run.train()
        if finished:
            export_run(folder, folder / runs.POLICY)
        return finished


def _inherit(learner: QLearner, folder: Path, world: World) -> Provenance | None:
    """Start both networks from what another run would export, and return where that came from."""
    theirs = runs.read_plan(folder).recipe
    progress, tensors = runs.read_checkpoint(folder)
    recipe = learner.recipe
    refitted = theirs.network.changed(**recipe.network.model_dump(include=FRONT_END_SETTINGS))
    if (refitted, theirs.frames, progress.spec.actions) != (recipe.network, recipe.frames, world.actions):
        raise InputError(
            f"To start from {folder}, a run needs its actions and its frames.* and network.* settings. "
            "Only the front-end may differ."
        )
    if (
        theirs.network.changed(mask_floor=recipe.network.mask_floor) != recipe.network
    ):  # another front-end starts afresh
        prefix = f"{theirs.played}.front_end."
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(prefix)}
        tensors |= learner.online.front_end.state_dict(prefix=prefix) if learner.online.front_end else {}
    for part in (learner.online, learner.average):
        load_weights(part, theirs.played, tensors)
    return progress.spec.provenance


def command(plan: Plan, folder: Path | str) -> str:
    """The command line that makes this run."""
    usual = settings(make_plan(plan.name, describe(plan.env.id)))
    words = ["attnpolicy", "train", plan.name, "--env", plan.env.id, "--out", str(folder)]
    words += ["--seed", str(plan.seed), "--steps", str(plan.recipe.steps)]
    words += ["--start-from", plan.start_from] if plan.start_from else []
    for key, value in settings(plan).items():
        if key != "steps" and (key not in usual or value != usual[key]):
            words += ["--set", assignment(key, value)]
    return shlex.join(words)


def mask_picture(network: QNetwork, stacks: torch.Tensor) -> torch.Tensor:  # [3, 3 * h, B * w], from 0 to 1
    """Three rows: the newest frames, their maps, and the products."""
    with torch.no_grad(), noiseless(network):
        maps = torch.nn.functional.interpolate(network(stacks)[1][:, None], stacks.shape[2:])
    frames = (stacks[:, -network.frames.channels :] / 255).expand(-1, 3, -1, -1)
    return torch.cat([*torch.cat([frames, maps.expand_as(frames), frames * maps], dim=2)], dim=2)


class _Run:
    def __init__(
        self,
        plan: Plan,
        folder: Path,
        learner: QLearner,
        parent: Provenance | None,
        worlds: Sequence[World],
        watcher: Watcher,
        stopped: Callable[[], bool],
    ) -> None:
        recipe = plan.recipe
        self.plan, self.folder, self.learner, self.watcher, self.stopped = plan, folder, learner, watcher, stopped
        self.worlds, self.evaluation_worlds = worlds[: recipe.worlds], worlds[recipe.worlds :]
        self.spec = PolicySpec(
            frames=recipe.frames, actions=worlds[0].actions, attention=recipe.network.front_end != "none", env=plan.env
        )
        self.explorer = Explorer(
            TorchModel(learner.online, self.spec, recipe.worlds, recipe), recipe.worlds, recipe.explore_hold
        )
        self.actor = LocalPolicy(plan.name, self.explorer)
        self.evaluated = LocalPolicy(plan.name, TorchModel(learner.played, self.spec, len(self.evaluation_worlds)))
        progress = self._restore() if (folder / runs.CHECKPOINT).exists() else runs.Progress(spec=self.spec)
        self.step, self.games, self.evaluations = progress.step, progress.games, list(progress.evaluations)
        self.parent = parent or progress.parent
        self.began = time.monotonic() - progress.seconds
        self.scores: deque[float] = deque(maxlen=recipe.worlds)
        self.log = SummaryWriter(str(folder), purge_step=self.step + 1, flush_secs=10)

    def _restore(self) -> runs.Progress:
        progress, tensors = runs.read_checkpoint(self.folder)
        self.learner.restore(tensors)
        if progress.step < self.plan.recipe.steps:
            self.watcher.note(
                f"Resuming at step {progress.step:,}. Checkpoints do not hold the replay, so "
                f"{self.plan.recipe.warm_up:,} steps of new play refill it before learning goes on."
            )
        return progress

    def close(self) -> None:
        self.log.close()

    def train(self) -> bool:
        recipe = self.plan.recipe
        if self.step >= recipe.steps:
            self.watcher.note(f"The run has already made {self.step:,} steps. Raise --steps to train it further.")
            return True
        seeds = np.random.default_rng([self.plan.seed, self.step])
        torch.manual_seed(seeds.integers(MAX_SEED))
        games = (Game(int(seeds.integers(MAX_SEED)), reseed=number < recipe.worlds) for number in count())
        self.explorer.rng, self.explorer.epsilon = seeds.spawn(1)[0], self.learner.epsilon(self.step)
        saved = time.monotonic()
        for steps in rollout(self.actor, self.worlds, games):
            self._learn(steps)
            done = self.step >= recipe.steps
            if done or self._crossed(LOG_EVERY):
                self._log_readings()
            if done or self._crossed(LOOK_EVERY):
                self._log_insides()
            if done or self._crossed(recipe.evaluate_every):
                self._evaluate()
            if done or self.stopped() or time.monotonic() - saved >= recipe.checkpoint_seconds:
                self._save()
                saved = time.monotonic()
                if done or self.stopped():
                    break
        return self.step >= recipe.steps

    def _crossed(self, period: int) -> bool:
        return self.step % period < len(self.worlds)

    def _learn(self, steps: list[Step]) -> None:
        self.step += len(steps)
        self.learner.observe(steps, self.step)
        self.explorer.epsilon = self.learner.epsilon(self.step)
        for world, step in enumerate(steps):
            if step.last:
                self.explorer.left[world] = 0
                self.games += 1
                self.scores.append(step.score)
                self.log.add_scalar("train/score", step.score, self.step)
        self.watcher.advance(self.step, fmean(self.scores) if self.scores else None)

    def _log_readings(self) -> None:
        readings = {name: float(value) for name, value in self.learner.readings.items()}
        if not np.isfinite(readings["loss"]):
            raise InputError(
                f"Training diverged by step {self.step:,}: the loss is {readings['loss']}. "
                "Check the environment's rewards, or lower --set learning_rate."
            )
        readings["epsilon"] = self.learner.epsilon(self.step)
        readings["learning_rate"] = self.learner.learning_rate(self.step)
        readings["steps_per_second"] = self.step / (time.monotonic() - self.began)
        for name, value in readings.items():
            self.log.add_scalar(f"train/{name}", value, self.step)

    def _log_insides(self) -> None:
        stacks = self.learner.replay.spread(SAMPLES)
        for name, share in dormant_shares(self.learner.online, stacks).items():
            self.log.add_scalar(f"dormant/{name}", share, self.step)
        if self.spec.attention:
            self.log.add_image("mask", mask_picture(self.learner.online, stacks[:: SAMPLES // 8]), self.step)

    def _evaluate(self) -> None:
        scores: list[float] = []
        games = [Game(seed, epsilon=0.001) for seed in range(self.plan.recipe.evaluation_games)]
        for steps in rollout(self.evaluated, self.evaluation_worlds, games):
            scores += [step.score for step in steps if step.last]
            if self.stopped():
                return
        seconds = time.monotonic() - self.began
        self.evaluations.append(runs.Evaluation(step=self.step, seconds=seconds, scores=tuple(scores)))
        self.log.add_scalar("evaluation/score", fmean(scores), self.step)
        self.watcher.note(f"Step {self.step:,}, {seconds:.0f} s: {fmean(scores):+.1f} over {len(scores)} whole games")

    def _provenance(self) -> Provenance:
        # Folders go by their names alone: a policy file travels, and the rest of a path is private.
        plan = self.plan.changed(start_from=self.plan.start_from and Path(self.plan.start_from).resolve().name)
        own = command(plan, self.folder.resolve().name)
        return Provenance(
            command=f"{self.parent.command} && {own}" if self.parent else own,
            steps=self.step + (self.parent.steps if self.parent else 0),
            device=device_name(self.learner.replay.frames.device),
            attnpolicy=version("attnpolicy"),
            settings=settings(self.plan),
        )

    def _save(self) -> None:
        self._log_readings()  # a diverged network must not replace a good checkpoint
        progress = runs.Progress(
            spec=self.spec.changed(provenance=self._provenance()),
            parent=self.parent,
            step=self.step,
            games=self.games,
            seconds=time.monotonic() - self.began,
            evaluations=tuple(self.evaluations),
        )
        samples = self.learner.replay.spread(SAMPLES)
        runs.write_checkpoint(self.folder, progress, self.learner.tensors() | {"samples": samples})
        self.log.flush()
