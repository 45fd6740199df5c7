"""The command line's arguments and exit statuses. The work, and its slow imports, are in `commands`."""

import os
import signal
import sys
from importlib.metadata import entry_points, version
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated

import typer

from attnpolicy.errors import AttnPolicyError

STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}
BAD_INPUT = 2
REPORT = Path("attnpolicy-report")

PolicyName = Annotated[
    str,
    typer.Argument(metavar="POLICY", help="A shipped agent, a policy file, grpc://HOST:PORT/MODEL or module:function."),
]
Env = Annotated[str | None, typer.Option(help="A Gymnasium id.", show_default="the policy's own")]
Seed = Annotated[int, typer.Option(help="The first episode's seed.")]
MaxSteps = Annotated[int | None, typer.Option(help="Truncate episodes here.", show_default="the policy's cap")]
Sticky = Annotated[
    float | None,
    typer.Option(help="Atari: the chance that an action sticks.", show_default="play: as in training; test: 0.25"),
]
Imports = Annotated[
    list[str] | None,
    typer.Option("--import", metavar="MODULE", help="Import a module or .py file, whose code the suite or case names."),
]
Cluster = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="Run on a Dask cluster that you trust: tcp://HOST:PORT or a scheduler file."),
]
Out = Annotated[Path, typer.Option(help="The folder for report.html, report.json and junit.xml.")]


def demo(out: Out = REPORT) -> None:
    """Serve the agent `pong`, test it over gRPC, and write a report."""
    from attnpolicy import commands

    commands.demo(out)


def inspect(
    policy: PolicyName, as_json: Annotated[bool, typer.Option("--json", help="Print the spec as JSON.")] = False
) -> None:
    """Show a policy's spec: its frames, actions, environment and origin."""
    from attnpolicy import commands

    commands.inspect(policy, as_json)


def play(
    policy: PolicyName,
    video: Annotated[
        Path | None, typer.Option(help="Save the first episode, with its map: .webm, .mp4 or .gif.")
    ] = None,
    record: Annotated[
        Path | None, typer.Option(help="Save every episode's frames, losslessly, for `test --frames`: .npz.")
    ] = None,
    episodes: Annotated[int, typer.Option(help="Whole games to play.")] = 1,
    seed: Seed = 0,
    env: Env = None,
    max_steps: MaxSteps = None,
    sticky_actions: Sticky = None,
) -> None:
    """Play whole games and print their scores."""
    from attnpolicy import commands

    commands.play(policy, commands.Setting(env, max_steps, sticky_actions, episodes, seed), video, record)


def test(
    policy: PolicyName,
    suite: Annotated[
        str | None,
        typer.Option(help="paper, camera, timing, transfer, full, or a TOML file.", show_default="paper"),
    ] = None,
    perturb: Annotated[
        list[str] | None,
        typer.Option(help="A condition: fog@2, gaussian_noise=0.1, tint=1,hue=0.3, fog+shake or module:function."),
    ] = None,
    transfer: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="A changed environment: mode=1, sticky_actions=0.5 or any keyword."),
    ] = None,
    frames: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Test on a video, a folder of images or an .npz, with no environment."),
    ] = None,
    out: Out = REPORT,
    episodes: Annotated[
        int | None, typer.Option(help="Whole games for each condition.", show_default="the suite's, or 25")
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(help="The retention or agreement that passes, from 0 to 1.", show_default="the suite's, or 0.9"),
    ] = None,
    find_limit: Annotated[
        bool, typer.Option("--find-limit", help="Search each perturbation for the strength that breaks the policy.")
    ] = False,
    cases: Annotated[int, typer.Option(help="How many of the worst failures to shrink and save.")] = 5,
    seed: Seed = 0,
    env: Env = None,
    max_steps: MaxSteps = None,
    sticky_actions: Sticky = None,
    every: Annotated[int, typer.Option(help="Use one frame in this many of the recording.")] = 1,
    worlds: Annotated[int, typer.Option(help="Environments to run at once, in each worker.")] = 16,
    workers: Annotated[
        int | None, typer.Option(help="Share the games among this many processes.", show_default="1")
    ] = None,
    cluster: Cluster = None,
    imports: Imports = None,
    resume: Annotated[bool, typer.Option(help="Keep the episodes of an interrupted test in --out.")] = True,
) -> None:
    """Test a policy under perturbations. Exits 0 if it passes, 1 if it fails and 3 if that is not settled."""
    from attnpolicy import commands

    verdict = commands.test(
        policy,
        suite,
        out,
        transfer or [],
        perturb=perturb or [],
        frames=frames,
        episodes=episodes,
        threshold=threshold,
        find_limit=find_limit,
        cases=cases,
        seed=seed,
        env=env,
        max_steps=max_steps,
        sticky_actions=sticky_actions,
        every=every,
        worlds=worlds,
        workers=workers,
        cluster=cluster,
        imports=imports or [],
        resume=resume,
    )
    raise typer.Exit(STATUS[verdict])


def replay(
    case: Annotated[Path, typer.Argument(metavar="CASE", help="A file from the folder cases of a report.")],
    policy: Annotated[str | None, typer.Option(help="The policy to try.", show_default="the case's file")] = None,
    video: Annotated[
        Path | None, typer.Option(help="Save clean and perturbed play side by side: .webm, .mp4 or .gif.")
    ] = None,
    frames: Annotated[
        str | None, typer.Option(metavar="PATH", help="Where the case's recording is, if it has moved.")
    ] = None,
    imports: Imports = None,
) -> None:
    """Make a saved failure happen again. Exits 1 if it still fails, and 0 if it no longer does."""
    from attnpolicy import commands

    raise typer.Exit(STATUS[commands.replay(case, policy, frames, imports or [], video)])


def _show_version(asked: bool) -> None:
    if asked:
        print(f"attnpolicy {version('attnpolicy')}")
        raise typer.Exit


def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Train visual-attention RL agents, serve them over gRPC, and find out what breaks them."""


def main() -> None:
    """Run a command. Errors that the user can mend end in one message and exit status 2."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, callback=_root)
    own = {command.__name__: command for command in (demo, inspect, play, test, replay)}
    for command in own.values():
        app.command()(command)
    others = entry_points(group="attnpolicy.commands")
    asked = sys.argv[1] if sys.argv[1:] else ""
    for entry in others:
        if entry.name == asked or asked not in (*own, *others.names):  # help and typos need the whole list
            app.command(entry.name)(entry.load())
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a name that the terminal's encoding lacks
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its own log repeats our errors, less clearly
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwind, so that children are stopped
    try:
        app(prog_name="attnpolicy")
    except (AttnPolicyError, OSError) as error:
        from attnpolicy.terminal import printable

        text = str(error)
        if isinstance(error, OSError) and error.filename:
            text = f"Cannot use {error.filename}: {error.strerror}. Check that path."
        print(f"Error: {printable(text)}", file=sys.stderr)
        sys.exit(BAD_INPUT)
    except Exception:  # such as an environment's own: Python's status, 1, would say that the policy failed
        sys.excepthook(*sys.exc_info())
        sys.exit(BAD_INPUT)
