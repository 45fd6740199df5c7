"""Hardening from start to end: choose what to teach, train the student, and test it beside its teacher."""

import os
import shlex
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from threading import Event

import torch

from attnpolicy.agents import find
from attnpolicy.envs import World
from attnpolicy.errors import InputError, UnknownNameError
from attnpolicy.files import writable, write_bytes
from attnpolicy.local import LocalPolicy, load
from attnpolicy.policy import Policy
from attnpolicy.robustness.games import rehearse
from attnpolicy.robustness.harness import Name, env_to_test, opened
from attnpolicy.robustness.own import import_all
from attnpolicy.robustness.perturbations import compose
from attnpolicy.robustness.report import Report
from attnpolicy.robustness.suite_files import assemble
from attnpolicy.robustness.suites import Condition, Suite, distinct
from attnpolicy.rollout import seed_range
from attnpolicy.spec import EnvSpec

from . import runs, trainer
from .before_after import EPISODES, FIRST_SEED, MAX_STEPS, Hardening, Trial, suite_for
from .clips import Clips
from .devices import choose_device
from .distiller import Distiller, asking
from .recipes import FIXED, STUDENT, AnyRecipe, Plan, assign, assignment, settings
from .settings import StudentRecipe

ON_RECORDING = EnvSpec(id="a recording")


def failed_in(path: Path, suite: Sequence[Condition], imported: frozenset[str]) -> list[Condition]:
    """The conditions that failed in a report. Users' own functions come from the suite, or from the report's cases."""
    path = path / "report.json" if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"There is no report {path}. Name a folder that `attnpolicy test` wrote, or its report.json.")
    failed = [c for c in Report.from_json(path.read_bytes(), str(path)).conditions[1:] if c.verdict == "fail"]
    if not failed:
        raise InputError(f"No condition failed in {path}. Leave out --from-report.")
    conditions = []
    for result in failed:
        if known := [condition for condition in suite if condition.name == result.name]:
            conditions += known
            continue
        own = [function.build(imported) for function in result.case.functions] if result.case else []
        try:
            perturbation = result.perturbation.build(own) if result.perturbation else None
        except UnknownNameError:
            raise InputError(f"{result.name} in {path} uses your own function. Name its suite with --suite.") from None
        conditions.append(Condition(result.name, result.description, perturbation, result.env_change, result.threshold))
    return conditions


class _Lessons(trainer.Course):
    def __init__(self, teacher: Policy, own: Sequence[Condition], clips: Clips | None, words: list[str]) -> None:
        self._teacher, self._clips, self._words = teacher, clips, words
        layers = [condition.perturbation.layers() for condition in own if condition.perturbation]
        self._own = [compose(*(replace(layer, window=None) for layer in each)) for each in layers]  # spells are short

    def worlds(self, plan: Plan) -> AbstractContextManager[Sequence[World]]:
        return nullcontext(self._clips.worlds(plan.env, plan.recipe.worlds)) if self._clips else super().worlds(plan)

    def setting(self, plan: Plan, world: World) -> tuple[tuple[str, ...], EnvSpec | None]:
        return self._teacher.spec.actions, self._teacher.spec.env if self._clips else plan.env

    def learner(self, recipe: AnyRecipe, actions: int, device: torch.device) -> Distiller:
        assert isinstance(recipe, StudentRecipe)
        return Distiller(
            recipe, actions, device, self._clips.teach if self._clips else asking(self._teacher), self._own
        )

    def command(self, plan: Plan, folder: Path | str) -> str:
        usual = settings(plan.changed(recipe=_student_of(self._teacher)))
        words = [*self._words, "--seed", str(plan.seed), "--steps", str(plan.recipe.steps)]
        for key, value in settings(plan).items():
            if key not in (*FIXED, "steps") and value != usual.get(key):
                words += ["--set", assignment(key, value)]
        return shlex.join(words)


def _student_of(teacher: Policy) -> StudentRecipe:
    """A student sees colour if its teacher does, and at least as many frames."""
    theirs, ours = teacher.spec.frames, STUDENT.frames
    return STUDENT.changed(frames=ours.changed(colour=theirs.colour, stack=max(ours.stack, theirs.stack)))


def run_folder(output: Path) -> Path:
    return output.with_name(f"{output.stem}-hardening")


def _public(name: str) -> str:
    """A policy file travels, so it names no folder and no server."""
    return "grpc://SERVER" if "://" in name else Path(name).name


def harden(
    policy: Policy | Name,
    output: Name,
    *,
    suite: Suite | Name | None = None,
    from_report: Name | None = None,
    frames: Name | None = None,
    out: Name | None = None,
    env: str | None = None,
    seed: int = 0,
    steps: int | None = None,
    assignments: Sequence[str] = (),
    episodes: int = EPISODES,
    max_steps: int = MAX_STEPS,
    imports: Iterable[str] = (),
    device: str = "auto",
    resume: bool = False,
    watcher: trainer.Watcher | None = None,
    stop: Event | None = None,
) -> Hardening | None:
    """Write a robust successor of `policy`, and a report in the run folder. The keywords are `harden`'s options.

    If `stop` is set while it trains, it saves a checkpoint and returns None.
    """
    output, chosen, imported = Path(output).expanduser(), choose_device(device), import_all(imports)
    folder = Path(out).expanduser() if out else run_folder(output)
    seed_range(FIRST_SEED, episodes)
    if episodes < 2 or max_steps < 1:
        raise InputError("The final test needs --episodes of 2 or more, and --max-steps of 1 or more.")
    with ExitStack() as stack:
        teacher = stack.enter_context(opened(policy, env))
        _protect(teacher, output, folder)
        place = None if frames is not None else env_to_test(teacher.spec, env)
        own = assemble(suite, (), place, imported).conditions if suite else ()
        own = distinct([*own, *(failed_in(Path(from_report), own, imported) if from_report else ())])
        recipe = _student_of(teacher).changed(
            teacher=f"{teacher.name} {teacher.version}",
            conditions=[repr(condition.perturbation) for condition in own if condition.perturbation],
            recording=frames and Path(frames).name,
        )
        plan = Plan(name="student", seed=0, env=place or ON_RECORDING, recipe=recipe).changed(seed=seed)
        plan = assign(plan, [*assignments, *([] if steps is None else [f"steps={steps}"])])
        runs.check_folder(folder, plan, resume)
        tested = suite_for(own)
        if place:
            rehearse(teacher, plan.env, own)
        clips = stack.enter_context(Clips(frames, teacher, own, watcher is None)) if frames is not None else None
        words = ["attnpolicy", "harden", _public(teacher.source or teacher.name), "-o", output.name]
        named = {
            "--env": env,
            "--suite": getattr(suite, "name", suite),
            "--from-report": from_report,
            "--frames": frames,
        }
        words += [word for flag, given in named.items() if given for word in (flag, _public(str(given)))]
        course = _Lessons(teacher, own, clips, words)
        if not trainer.train(plan, folder, chosen, resume=resume, watcher=watcher, stop=stop, course=course):
            return None
        write_bytes(output, (folder / runs.POLICY).read_bytes())
        where = clips.hold_out(folder / "held-out.npz") if clips else plan.env
        trial = Trial(teacher, load(output), where, episodes, max_steps, quiet=watcher is None)
        return trial.report(tested, own, course.command(plan, folder), folder)


def _protect(teacher: Policy, output: Path, folder: Path) -> None:
    """Refuse now what would overwrite the teacher, or fail after the training."""
    if output.is_dir() or output.resolve() == folder.resolve() or output.suffix != ".onnx":
        raise InputError(f"{output} does not name a policy file. Give -o a name that ends in .onnx.")
    if isinstance(teacher, LocalPolicy) and teacher.source:
        original = find(teacher.source)
        if any(path.exists() and path.samefile(original) for path in (output, folder / runs.POLICY)):
            raise InputError(f"That would overwrite {os.fspath(original)}, the original. Choose another -o or --out.")
    writable(output.parent)
