"""The command line's arguments and exit statuses. The work, and its slow imports, are in `commands`."""

import signal
import sys
from importlib.metadata import entry_points, version
from pathlib import Path
from typing import Annotated

import typer

from attnpolicy.errors import AttnPolicyError

STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}
BAD_INPUT = 2
REPORT = Path("attnpolicy-report")

PolicyName = Annotated[
    str, typer.Argument(metavar="POLICY", help="A shipped agent's name, a policy file, or grpc://HOST:PORT/MODEL.")
]
Env = Annotated[str | None, typer.Option(help="A Gymnasium id.", show_default="the policy's own")]
Seed = Annotated[int, typer.Option(help="The first episode's seed.")]
MaxSteps = Annotated[int | None, typer.Option(help="Truncate episodes here.", show_default="the policy's cap")]
Sticky = Annotated[
    float | None,
    typer.Option(help="Atari: the chance that an action sticks.", show_default="play: as in training; test: 0.25"),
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
    episodes: Annotated[int, typer.Option(help="Whole games to play.")] = 1,
    seed: Seed = 0,
    env: Env = None,
    max_steps: MaxSteps = None,
    sticky_actions: Sticky = None,
) -> None:
    """Play whole games and print their scores."""
    from attnpolicy import commands

    commands.play(policy, commands.Setting(env, max_steps, sticky_actions, episodes, seed), video)


def test(
    policy: PolicyName,
    suite: Annotated[str, typer.Option(help="The conditions to play: paper.")] = "paper",
    out: Out = REPORT,
    episodes: Annotated[int, typer.Option(help="Whole games for each condition.")] = 25,
    threshold: Annotated[float, typer.Option(help="The retention that passes, from 0 to 1.")] = 0.9,
    seed: Seed = 0,
    env: Env = None,
    max_steps: MaxSteps = None,
    sticky_actions: Sticky = None,
) -> None:
    """Test a policy on perturbed frames. Exits 0 if it passes, 1 if it fails and 3 if that is not settled."""
    from attnpolicy import commands

    setting = commands.Setting(env, max_steps, sticky_actions, episodes, seed)
    raise typer.Exit(STATUS[commands.test(policy, setting, suite, threshold, out)])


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
    own = {command.__name__: command for command in (demo, inspect, play, test)}
    for command in own.values():
        app.command()(command)
    others = entry_points(group="attnpolicy.commands")
    asked = sys.argv[1] if sys.argv[1:] else ""
    for entry in others:
        if entry.name == asked or asked not in (*own, *others.names):  # help and typos need the whole list
            app.command(entry.name)(entry.load())
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwind, so that children are stopped
    try:
        app(prog_name="attnpolicy")
    except (AttnPolicyError, OSError) as error:
        from attnpolicy.terminal import printable

        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(BAD_INPUT)
