"""The command `sweep`. Slow imports wait until it runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from attnpolicy.cli import STATUS, Cluster, Imports
from attnpolicy.errors import InputError

from .cli import Device, require_extra

if TYPE_CHECKING:
    from .sweep_files import Sweep


def sweep(
    file: Annotated[
        str | None, typer.Argument(metavar="FILE", help="A TOML file or a shipped sweep. Without one, list those.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The folder for the runs, sweep.html and sweep.json.")] = None,
    workers: Annotated[
        int | None, typer.Option(help="Runs at once on this machine.", show_default="1, or as many as the GPUs take")
    ] = None,
    cluster: Cluster = None,
    device: Device = "auto",
    runs_per_gpu: Annotated[
        int | None, typer.Option(help="How many runs share a GPU.", show_default="the file's, or 1")
    ] = None,
    env: Annotated[list[str] | None, typer.Option(help="A game, in place of the file's; repeatable.")] = None,
    seeds: Annotated[int | None, typer.Option(help="Seeds 0 to N-1, in place of the file's.", metavar="N")] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting of every run; repeatable.")
    ] = None,
    imports: Imports = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the file and list its runs.")] = False,
) -> None:
    """Train and evaluate recipes by games by seeds, skipping what is done. Exits 1 if a run failed."""
    from attnpolicy.terminal import say

    from .sweep_files import read_sweep, require_games, shipped

    if file is None:
        for name in shipped():
            say(f"{name:<18}{len((each := read_sweep(name)).runs):>5,} runs  {each.description}")
        return
    chosen = read_sweep(
        file,
        games=env or (),
        seeds=seeds,
        assignments=assignments or (),
        runs_per_gpu=runs_per_gpu,
        imports=imports or (),
    )
    if dry_run:
        require_games(chosen.runs)
        _list_runs(chosen, out)
        return
    if out is None:
        raise InputError("Name a folder for the runs with --out, or list them with --dry-run.")
    require_extra()
    from .sweep import run_sweep
    from .sweep_page import table
    from .sweep_summary import PAGE

    try:
        summary = run_sweep(chosen, out, workers=workers, cluster=cluster, device=device, quiet=False)
    except KeyboardInterrupt:
        say(f"Interrupted. Finished runs are kept in {out}, and the same command goes on from there.")
        raise
    if len(summary.missing) < len(chosen.runs):
        for number, line in enumerate([*table(summary), *summary.notes, f"Page: {(out / PAGE).resolve()}"]):
            say(line, None if number else "bold")
    if summary.missing:
        say(f"{len(summary.missing):,} of {len(chosen.runs):,} runs failed. The same command tries them again.", "red")
        raise typer.Exit(STATUS["fail"])


def _list_runs(chosen: "Sweep", out: Path | None) -> None:
    from attnpolicy.terminal import say

    from .sweep_results import read_result

    left = []
    for run in chosen.runs:
        done = out is not None and read_result(out / run.folder, run.plan).finished
        left += [] if done else [run.plan.recipe.steps]
        say(f"{run}: {'done' if done else f'{run.plan.recipe.steps:,} steps'}")
    say(f"{len(left):,} of {len(chosen.runs):,} runs are left, with {sum(left):,} steps.", "bold")
