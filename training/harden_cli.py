"""The `harden` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from attnpolicy.cli import STATUS, Env, Imports, PolicyName

from .cli import Assignments, Device, RunSeed, Steps, prepare

if TYPE_CHECKING:
    from .before_after import Hardening


def harden(
    policy: PolicyName,
    output: Annotated[Path, typer.Option("--output", "-o", help="The policy file to write.")],
    suite: Annotated[str | None, typer.Option(help="Also train on this suite: a name or a TOML file.")] = None,
    from_report: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also train on the conditions that failed in this report.")
    ] = None,
    frames: Annotated[
        str | None, typer.Option(metavar="PATH", help="Learn from a recording alone, with no environment.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The folder for the run and its report.", show_default="NAME-hardening")
    ] = None,
    env: Env = None,
    seed: RunSeed = None,
    steps: Steps = None,
    assignments: Assignments = None,
    episodes: Annotated[int, typer.Option(help="Games for each condition of the final test.")] = 8,
    max_steps: Annotated[int, typer.Option(help="Where those games are cut. Clean games are played whole.")] = 500,
    imports: Imports = None,
    device: Device = "auto",
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run that the same command began.")] = False,
) -> None:
    """Train a robust successor, and test both. Exits 1 if clean play got worse, and 3 if that is not settled."""
    prepare()
    import torch

    from attnpolicy.terminal import say

    from . import harden as hardening
    from .before_after import PAGE
    from .progress import TrainingBar

    torch.set_num_threads(max(1, torch.get_num_threads() // 2))  # playing and learning run side by side
    bar = TrainingBar(scored=frames is None)
    result = hardening.harden(
        policy,
        output,
        suite=suite,
        from_report=from_report,
        frames=frames,
        out=out,
        env=env,
        seed=seed or 0,
        steps=steps,
        assignments=assignments or [],
        episodes=episodes,
        max_steps=max_steps,
        imports=imports or [],
        device=device,
        resume=resume,
        watcher=bar,
        stop=bar.stop,
    )
    if result is None:
        say("Stopped, with a checkpoint saved. To go on, repeat the command with --resume.")
        raise typer.Exit(130)
    _print(result)
    say(f"Wrote {output}\nReport: {((out or hardening.run_folder(output)) / PAGE).resolve()}")
    raise typer.Exit(STATUS[result.clean.verdict])


def _print(result: "Hardening") -> None:
    from rich.box import SIMPLE_HEAD
    from rich.table import Column, Table

    from attnpolicy.robustness.printing import COLOURS
    from attnpolicy.robustness.statistics import percent
    from attnpolicy.terminal import console, printable, say

    def shown(*figures: float | None) -> list[str]:
        return ["-" if figure is None else percent(figure) for figure in figures]

    title = "Agreement" if result.teacher.recording else "Retention"
    table = Table(
        Column(title, overflow="fold"), *(Column(t, justify="right") for t in ("Before", "After")), box=SIMPLE_HEAD
    )
    for group in result.filled:
        table.add_row(f"{group.capitalize()}, mean", *shown(*result.means(group)), style="bold")
        for before, after in result.rows(group):
            table.add_row(f"  {printable(before.name)}", *shown(before.figure, after.figure))
    console.print(table)
    for gap in result.gaps:
        say(gap)
    say(result.clean.reason, f"bold {COLOURS[result.clean.verdict]}")
