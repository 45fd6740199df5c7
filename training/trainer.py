"""A training run: play, learn, log, evaluate and checkpoint until the steps are done or someone says stop."""

import shlex
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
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
from attnpolicy.spec import EnvSpec, PolicySpec, Provenance

from . import runs
from .actor import TorchModel, blank_inputs
from .devices import device_name
from .export import export_run
from .learner import Learner, load_weights
from .learners import make_learner
from .networks import Network, noiseless
from .recipes import AnyRecipe, Plan, assign, assignment, make_plan, settings
from .settings import FrontEndSettings

LOG_EVERY = 2_000  # steps
LOOK_EVERY = 10_000  # steps between looks at the dormant units and the mask
SAMPLES = 64  # real stacks kept in a checkpoint, for export to check itself on


class Watcher:
    """Hears how a run is going. The command line's is a progress bar."""

    def begin(self, title: str, steps: int) -> None:
        """The run is about to make its first step."""

    def end(self) -> None:
        """It has made its last."""

    def note(self, text: str) -> None:
        """Something worth a line."""

    def advance(self, step: int, score: float | None) -> None:
        """`score` is the mean of the latest training games."""


class Course:
    """Where a run plays, and what learns there. `harden` has its own."""

    def worlds(self, plan: Plan) -> AbstractContextManager[Sequence[World]]:
        return open_worlds(plan.env.changed(options=plan.env.options | plan.recipe.shaping), plan.recipe.worlds)

    def setting(self, plan: Plan, world: World) -> tuple[tuple[str, ...], EnvSpec | None]:
        """The actions and the environment that go into the policy's spec."""
        return world.actions, plan.env

    def learner(self, recipe: AnyRecipe, actions: int, device: torch.device) -> Learner:
        return make_learner(recipe, actions, device)

    def command(self, plan: Plan, folder: Path | str) -> str:
        return command(plan, folder)


def train(
    plan: Plan,
    folder: Path,
    device: torch.device,
    *,
    resume: bool = False,
    watcher: Watcher | None = None,
    stop: Event | None = None,
    course: Course | None = None,
) -> bool:
    """Train to the end and write the policy file. If `stop` is set first, save a checkpoint and return False."""
    runs.check_folder(folder, plan, resume)  # before the slow part
    course, watcher, recipe = course or Course(), watcher or Watcher(), runs.kept_recipe(folder, plan)
    with ExitStack() as stack:
        worlds = [*stack.enter_context(course.worlds(plan))]
        worlds += stack.enter_context(open_worlds(plan.env, min(recipe.evaluation_games, WORLDS)))
        actions, env = course.setting(plan, worlds[0])
        torch.manual_seed(plan.seed)
        learner = course.learner(recipe, len(actions), device)
        attention, state_size = recipe.network.front_end != "none", learner.online.state_size
        spec = PolicySpec(frames=recipe.frames, actions=actions, attention=attention, state_size=state_size, env=env)
        fresh = not (folder / runs.CHECKPOINT).exists()
        parent = _inherit(learner, Path(plan.start_from), actions) if plan.start_from and fresh else None
        stack.enter_context(runs.claim(folder, plan, resume))
        begun = runs.Progress(spec=spec, parent=parent)
        stack.callback(watcher.end)
        where = f"on {plan.env.summary} for {recipe.steps:,} steps, on the {device_name(device)}"
        watcher.begin(f"Training {plan.name} {where}", recipe.steps)
        run = _Run(plan, folder, course, learner, begun, worlds, watcher, (stop or Event()).is_set)
        with closing(run):
            finished = run.train()
        if finished:
            export_run(folder, folder / runs.POLICY)
        return finished


def _inherit(learner: Learner, folder: Path, actions: tuple[str, ...]) -> Provenance | None:
    """Start the networks from what another run would export, and return where that came from."""
    theirs = runs.read_plan(folder).recipe
    progress, tensors = runs.read_checkpoint(folder)
    recipe, old, new = learner.recipe, theirs.network, learner.recipe.network
    refitted = old.changed(**new.model_dump(include={*FrontEndSettings.model_fields, "pooled"}))
    fits = type(theirs) is type(recipe) and refitted == new and old.pooled in (0, new.pooled)
    if not fits or (theirs.frames, progress.spec.actions) != (recipe.frames, actions):
        raise InputError(
            f"To start from {folder}, a run needs its learner, its actions and its frames.* and network.* settings. "
            "Only the front-end may differ, and network.pooled may rise from 0."
        )
    afresh: dict[str, torch.nn.Module | None] = {}
    if old.changed(mask_floor=new.mask_floor, pooled=new.pooled) != new:
        afresh["front_end"] = learner.online.front_end
    if (added := learner.online.encoder.anywhere) and not old.pooled:
        afresh["encoder.anywhere"] = added
        torch.nn.init.zeros_(added.join.weight)  # so that it changes nothing at first
    for name, module in afresh.items():
        prefix = f"{theirs.played}.{name}."
        tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith(prefix)}
        tensors |= module.state_dict(prefix=prefix) if module else {}
    for part in {learner.online, learner.parts.get("average", learner.online)}:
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


def mask_picture(network: Network, spec: PolicySpec, stacks: torch.Tensor) -> torch.Tensor:  # [3, 3 * h, B * w]
    """Three rows, from 0 to 1: the newest frames, their maps, and the products."""
    with torch.no_grad(), noiseless(network):
        maps = network(stacks, *blank_inputs(spec, len(stacks), stacks.device)[1:])[1]
    maps = torch.nn.functional.interpolate(maps[:, None], stacks.shape[2:])
    frames = (stacks[:, -network.frames.channels :] / 255).expand(-1, 3, -1, -1)
    return torch.cat([*torch.cat([frames, maps.expand_as(frames), frames * maps], dim=2)], dim=2)


class _Run:
    def __init__(
        self,
        plan: Plan,
        folder: Path,
        course: Course,
        learner: Learner,
        begun: runs.Progress,
        worlds: Sequence[World],
        watcher: Watcher,
        stopped: Callable[[], bool],
    ) -> None:
        recipe = plan.recipe
        self.plan, self.folder, self.learner, self.watcher, self.stopped = plan, folder, learner, watcher, stopped
        self.worlds, self.evaluation_worlds = worlds[: recipe.worlds], worlds[recipe.worlds :]
        self.course, self.spec = course, begun.spec
        self.evaluated = LocalPolicy(plan.name, TorchModel(learner.played, self.spec, len(self.evaluation_worlds)))
        progress = self._restore() if (folder / runs.CHECKPOINT).exists() else begun
        self.step, self.games, self.evaluations = progress.step, progress.games, list(progress.evaluations)
        self.parent = progress.parent
        self.began = time.monotonic() - progress.seconds
        self.scores: deque[float] = deque(maxlen=recipe.worlds)
        self.log = SummaryWriter(str(folder), purge_step=self.step + 1, flush_secs=10)

    def _restore(self) -> runs.Progress:
        progress, tensors = runs.read_checkpoint(self.folder)
        self.learner.restore(tensors)
        if progress.step < self.plan.recipe.steps:
            self.watcher.note(
                f"Resuming at step {progress.step:,}. Checkpoints do not hold the replay, so new play refills it."
            )
        return progress

    def close(self) -> None:
        self.log.close()
        self.learner.settle()

    def train(self) -> bool:
        recipe = self.plan.recipe
        if self.step >= recipe.steps:
            self.watcher.note(f"The run has already made {self.step:,} steps. Raise --steps to train it further.")
            return True
        seeds = np.random.default_rng([self.plan.seed, self.step])
        torch.manual_seed(seeds.integers(MAX_SEED))
        games = (Game(int(seeds.integers(MAX_SEED)), reseed=number < recipe.worlds) for number in count())
        actor = self.learner.actor(self.spec, seeds.spawn(1)[0], self.step)
        saved = time.monotonic()
        for steps in rollout(actor, self.worlds, games):
            self._learn(steps)
            done = self.step >= recipe.steps
            if done or self._crossed(LOG_EVERY):
                self._log_readings()
            if done or self._crossed(LOOK_EVERY):
                self._log_insides()
            if recipe.evaluation_games and (done or self._crossed(recipe.evaluate_every)):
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
        for step in steps:
            if step.last:
                self.games += 1
                self.scores.append(step.score)
                self.log.add_scalar("train/score", step.score, self.step)
        self.watcher.advance(self.step, fmean(self.scores) if self.scores else None)

    def _log_readings(self) -> None:
        self.learner.settle()
        readings = {name: float(value) for name, value in self.learner.readings.items()}
        if not np.isfinite(readings.get("loss", 0)):
            raise InputError(
                f"Training diverged by step {self.step:,}: the loss is {readings['loss']}. "
                "Check the environment's rewards, or lower --set learning_rate."
            )
        readings["steps_per_second"] = self.step / (time.monotonic() - self.began)
        for name, value in readings.items():
            self.log.add_scalar(f"train/{name}", value, self.step)

    def _log_insides(self) -> None:
        stacks = self.learner.replay.spread(SAMPLES)
        for name, figure in self.learner.insides(stacks).items():
            self.log.add_scalar(name, figure, self.step)
        if self.spec.attention:
            self.log.add_image("mask", mask_picture(self.learner.online, self.spec, stacks[:: SAMPLES // 8]), self.step)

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
        # Files go by their names alone: a policy file travels, and the rest of a path is private.
        plan = self.plan.changed(start_from=self.plan.start_from and Path(self.plan.start_from).resolve().name)
        if model := plan.recipe.network.saliency_model:
            plan = assign(plan, [assignment("network.saliency_model", Path(model).name)])
        own = self.course.command(plan, self.folder.resolve().name)
        return Provenance(
            command=f"{self.parent.command} && {own}" if self.parent else own,
            steps=self.step + (self.parent.steps if self.parent else 0),
            device=device_name(self.learner.replay.frames.device),
            attnpolicy=version("attnpolicy"),
            settings=settings(plan),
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
