"""The `train`, `recipes` and `export` commands. PyTorch is imported only when it is needed."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from attnpolicy.errors import InputError

EXTRA = ("torch", "onnxscript", "safetensors", "tensorboard", "filelock")

RunSeed = Annotated[int | None, typer.Option(help="The run's seed.", show_default="0")]
Steps = Annotated[int | None, typer.Option(help="Agent steps in all.", show_default="the recipe's")]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change one setting; repeatable.")
]
Device = Annotated[str, typer.Option(help="auto, cpu or cuda.")]


def require_extra() -> None:
    if missing := [name for name in EXTRA if find_spec(name) is None]:
        raise InputError(
            f"This command needs {', '.join(missing)}. Install the `train` extra: in a checkout, pip install '.[train]'"
        )


def prepare() -> None:
    """Get this process ready to train."""
    require_extra()
    # PyTorch's threads spin while they wait. Left long, that makes training 50 times slower on a busy machine.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    from .devices import tune_process

    tune_process()


def train(
    recipe: Annotated[str, typer.Argument(help="Such as quick; `attnpolicy recipes` lists them.")],
    env: Annotated[str, typer.Option(help="A Gymnasium id, such as ALE/Pong-v5 or my_module:MyEnv-v0.")],
    out: Annotated[Path, typer.Option(help="The run folder: new or empty, unless resuming.")],
    seed: RunSeed = None,
    steps: Steps = None,
    assignments: Assignments = None,
    start_from: Annotated[Path | None, typer.Option(help="Begin with the weights of this run folder.")] = None,
    atari_100k: Annotated[bool, typer.Option("--atari-100k", help="Follow the Atari 100K protocol.")] = False,
    device: Device = "auto",
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out, with its settings.")] = False,
) -> None:
    """Train an agent, and write OUT/policy.onnx."""
    prepare()
    from attnpolicy.envs import describe
    from attnpolicy.terminal import say

    from . import runs, trainer
    from .devices import choose_device
    from .progress import TrainingBar
    from .recipes import ATARI_100K, assign, make_plan

    plan = make_plan(recipe, describe(env))
    if resume and (out / runs.PLAN).exists():
        stored = runs.read_plan(out)
        plan = stored if stored.name == recipe and stored.env.id in (env, plan.env.id) else plan
    if atari_100k:
        if plan.env.atari is None:
            raise InputError(f"--atari-100k is for Atari games, and {env} is not one. Use --steps 100000.")
        plan = assign(plan, ATARI_100K)
    plan = assign(plan, [*(assignments or []), *([] if steps is None else [f"steps={steps}"])])
    plan = plan if seed is None else plan.changed(seed=seed)
    plan = plan if start_from is None else plan.changed(start_from=str(start_from))
    bar = TrainingBar()
    if not trainer.train(plan, out, choose_device(device), resume=resume, watcher=bar, stop=bar.stop):
        say(f"Stopped, with a checkpoint saved. To go on:\n  {trainer.command(plan, out)} --resume")
        raise typer.Exit(130)
    say(f"Wrote {out / runs.POLICY}")


def recipes(name: Annotated[str | None, typer.Argument(help="Show all of this recipe's settings.")] = None) -> None:
    """List the recipes that `train` takes."""
    from attnpolicy.terminal import say

    from .recipes import DESCRIPTIONS, FIXED, RECIPES, assignment, find_recipe, flatten

    if name is not None:
        for key, value in flatten(find_recipe(name).model_dump(mode="json")).items():
            if key not in FIXED:
                say(assignment(key, value))
        return
    for known, recipe in RECIPES.items():
        say(f"{known:<17}{recipe.steps:>11,} steps  {DESCRIPTIONS[known]}")


def export(
    source: Annotated[str, typer.Argument(metavar="DIR", help="A run folder; with --int8, also a policy.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The policy file to write.")],
    int8: Annotated[bool, typer.Option("--int8", help="Use 8-bit arithmetic, if it plays the same.")] = False,
    half: Annotated[bool, typer.Option("--half", help="Halve the file, by storing weights in 16 bits.")] = False,
    episodes: Annotated[int, typer.Option(help="Games that the check of --int8 plays in each form.")] = 25,
    env: Annotated[str | None, typer.Option(help="Where it plays them.", show_default="the policy's own")] = None,
) -> None:
    """Write a run's latest checkpoint as one ONNX policy file."""
    from attnpolicy.agents import find
    from attnpolicy.terminal import say

    if int8 and not Path(source).is_dir():
        _tune(find(source), output, episodes, env)
        return
    require_extra()
    from .export import export_run

    difference = export_run(Path(source), output, half)
    say(f"Wrote {output} ({output.stat().st_size / 1e6:.1f} MB), within {difference:.0e} of PyTorch on real frames")
    if int8:
        try:
            _tune(output, output, episodes, env)
        except InputError as error:
            say(f"{error} The file stays in full precision.")


def _tune(source: Path, output: Path, episodes: int, env: str | None) -> None:
    from attnpolicy.envs import choose
    from attnpolicy.model import OnnxModel
    from attnpolicy.terminal import GamesBar, say
    from attnpolicy.tuning import write_int8

    with GamesBar("Checking int8", 3 * episodes) as bar:
        check = write_int8(source, output, choose(OnnxModel(source).spec, env), episodes, bar.watch)
    say(
        f"Wrote {output} in int8 ({output.stat().st_size / 1e6:.1f} MB). It takes the same action on "
        f"{check.agreement:.0%} of frames, and keeps {check.retention:.0%} of the score."
    )
