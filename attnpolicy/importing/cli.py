"""The `import` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from attnpolicy.spec import EnvSpec

GAMES, STEPS = 3, 500  # of the short game, for the policy and for random play


def _option(panel: str, metavar: str | None, text: str, default: str | bool = False) -> Any:
    return typer.Option(help=text, metavar=metavar, show_default=default, rich_help_panel=panel)


def import_policy(
    context: typer.Context,
    source: Annotated[Path, typer.Argument(metavar="FILE", help="An ONNX file, or a Stable-Baselines3 zip.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The policy file to write.")],
    env: Annotated[
        str | None,
        typer.Option(metavar="ID", help="The Gymnasium id that it plays. Ends the import with a short game."),
    ] = None,
    pixel_range: Annotated[str | None, _option("Frames", "1|255", "White, for a float input.")] = None,
    mean: Annotated[str | None, _option("Frames", "A,B,C", "Subtracted from pixels in that range.")] = None,
    std: Annotated[str | None, _option("Frames", "A,B,C", "What they are then divided by.")] = None,
    colour: Annotated[str | None, _option("Frames", "grey|rgb|bgr", "The channels.", "rgb for 3, 6, 9...")] = None,
    resize: Annotated[str | None, _option("Frames", "stretch|pad|crop", "How frames fit.", "stretch")] = None,
    padding: Annotated[str | None, _option("Frames", "zeros|repeat", "The stack before frame one.", "zeros")] = None,
    input: Annotated[str | None, _option("Ports", "NAME", "The image input, if there are several.")] = None,
    input_shape: Annotated[str | None, _option("Ports", "1,4,84,84", "Its shape, if the file leaves it open.")] = None,
    layout: Annotated[str | None, _option("Ports", "nchw", "Its axes: n batch, s stack, c, h and w.")] = None,
    values: Annotated[str | None, _option("Ports", "NAME", "The output with the Q-values or logits.")] = None,
    state: Annotated[list[str] | None, _option("Ports", "IN=OUT", "Recurrent state; repeatable.")] = None,
    constant: Annotated[list[str] | None, _option("Ports", "IN=NUMBER", "An input to hold; repeatable.")] = None,
    actions: Annotated[str | None, _option("Ports", "A,B,...", "The actions' names.", "the environment's")] = None,
    frame_skip: Annotated[int | None, _option("Atari", "N", "Emulator frames for each decision.", "4")] = None,
    sticky_actions: Annotated[float | None, _option("Atari", "P", "The chance that one sticks.", "the id's")] = None,
    auto_fire: Annotated[bool | None, _option("Atari", None, "Press FIRE at each new life.", "for zips")] = None,
) -> None:
    """Turn someone else's ONNX file or Stable-Baselines3 zip into a policy file."""
    from attnpolicy.terminal import say

    from .convert import convert_file
    from .hints import Flags

    given = {name: value for name, value in context.params.items() if name in Flags.model_fields}
    given |= {"state": ",".join(state or ()) or None, "constant": ",".join(constant or ()) or None}
    done = convert_file(source, output, Flags.read(given))
    spec, frames = done.spec, done.spec.frames
    say(f"Network  {done.reading}")
    say(f"Frames   {frames.width} wide, {frames.height} high, {colour or frames.colour}, by {frames.resize}")
    if frames.colour == "rgb" and colour is None:
        say(f"         If its channels are {frames.stack * 3} grey frames instead, pass --colour grey.", "yellow")
    say(f"Stack    {frames.stack}, oldest first; padding: {frames.padding}")
    say(f"Actions  {', '.join(spec.actions)}")
    say(f"Batches  {'any size' if done.batched else 'any size, but one row at a time: the graph allows no more'}")
    say(f"Wrote {done.path} ({done.path.stat().st_size / 1e6:.1f} MB)", "bold")
    if spec.env:
        _short_game(done.path, spec.env)


def _short_game(path: Path, env: "EnvSpec") -> None:
    """A network that is fed wrongly still runs, but plays no better than chance."""
    from statistics import fmean

    from attnpolicy.envs import open_worlds
    from attnpolicy.local import load
    from attnpolicy.rollout import scores
    from attnpolicy.terminal import GamesBar, say

    say(f"Playing {GAMES} games of up to {STEPS} steps in {env.summary}")
    with open_worlds(env.changed(max_steps=STEPS), GAMES) as worlds, GamesBar("Playing", 2 * GAMES) as bar:
        policy = load(path)
        own, chance = (fmean(scores(policy, worlds, range(GAMES), bar.watch, epsilon)) for epsilon in (0, 1))
    say(f"Mean score {own:+.1f}; random play {chance:+.1f}", "bold")
    if own <= chance:
        say(
            "That is no better than random play. If the policy should be, check the lines above against its "
            "training: for an ONNX file --pixel-range first, and for a zip its wrappers.",
            "yellow",
        )
