"""The `train` and `export` commands. PyTorch is imported only when one of them runs."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from threading import Event
from typing import Annotated

import typer

from attnpolicy.errors import InputError

EXTRA = ("torch", "onnxscript", "safetensors", "tensorboard", "filelock")


def _require_extra() -> None:
    if missing := [name for name in EXTRA if find_spec(name) is None]:
        raise InputError(
            f"This command needs {', '.join(missing)}. Install the `train` extra: in a checkout, pip install '.[train]'"
        )


@contextmanager
def _stop_on_signals() -> Iterator[Event]:
    """Turn Ctrl-C and SIGTERM into an event, so that the run can save between two updates."""
    stop = Event()
    before = {number: signal.signal(number, lambda *_: stop.set()) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def train(
    recipe: Annotated[str, typer.Argument(help="The recipe: quick.")],
    env: Annotated[str, typer.Option(help="A Gymnasium id, such as ALE/Pong-v5 or my_module:MyEnv-v0.")],
    out: Annotated[Path, typer.Option(help="The run folder: new or empty, unless resuming.")],
    seed: Annotated[int | None, typer.Option(help="The run's seed.", show_default="0")] = None,
    steps: Annotated[int | None, typer.Option(help="Agent steps in all.", show_default="the recipe's")] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change one setting; repeatable.")
    ] = None,
    start_from: Annotated[Path | None, typer.Option(help="Begin with the weights of this run folder.")] = None,
    device: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out, with its settings.")] = False,
) -> None:
    """Train an agent, and write OUT/policy.onnx."""
    _require_extra()
    # PyTorch's threads spin while they wait. Left long, that makes training 50 times slower on a busy machine.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    from attnpolicy.envs import describe
    from attnpolicy.terminal import say

    from . import runs, trainer
    from .devices import choose_device, device_name, tune_process
    from .progress import TrainingBar
    from .recipes import assign, make_plan

    plan = make_plan(recipe, describe(env))
    if resume and (out / runs.PLAN).exists() and ((stored := runs.read_plan(out)).name, stored.env.id) == (recipe, env):
        plan = stored
    plan = assign(plan, [*(assignments or []), *([] if steps is None else [f"steps={steps}"])])
    plan = plan if seed is None else plan.changed(seed=seed)
    plan = plan if start_from is None else plan.changed(start_from=str(start_from))
    chosen = choose_device(device)
    tune_process()
    say(f"Training {recipe} on {plan.env.summary} for {plan.recipe.steps:,} steps, on the {device_name(chosen)}")
    with _stop_on_signals() as stop, TrainingBar(plan.recipe.steps) as bar:
        finished = trainer.train(plan, out, chosen, resume=resume, watcher=bar, stop=stop)
    if not finished:
        say(f"Stopped, with a checkpoint saved. To go on:\n  {trainer.command(plan, out)} --resume")
        raise typer.Exit(130)
    say(f"Wrote {out / runs.POLICY}")


def export(
    run: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder, finished or not.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The policy file to write.")],
) -> None:
    """Write a run's latest checkpoint as one ONNX policy file."""
    _require_extra()
    from attnpolicy.terminal import say

    from .export import export_run

    difference = export_run(run, output)
    say(f"Wrote {output} ({output.stat().st_size / 1e6:.1f} MB), within {difference:.0e} of PyTorch on real frames")
