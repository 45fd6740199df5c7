"""The `explain` command."""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from attnpolicy.cli import Env, PolicyName, Seed
from attnpolicy.errors import InputError

if TYPE_CHECKING:
    from .run import Explanation

OUT = Path("attnpolicy-explain")


def explain(
    policy: PolicyName,
    frames: Annotated[Path | None, typer.Option(help="A recording or one image, in place of a game.")] = None,
    out: Annotated[Path, typer.Option(help="The folder for explain.html, explain.webm and explain.json.")] = OUT,
    steps: Annotated[int, typer.Option(help="Frames to explain.")] = 600,
    skip: Annotated[int, typer.Option(help="Frames to pass over first.")] = 0,
    seed: Seed = 0,
    env: Env = None,
) -> None:
    """Draw a policy's saliency maps side by side, and score how far each can be trusted."""
    from attnpolicy.envs import choose, open_worlds
    from attnpolicy.functions import FunctionPolicy
    from attnpolicy.recordings import open_recording
    from attnpolicy.rollout import seed_range
    from attnpolicy.sources import open_policy
    from attnpolicy.terminal import Bar, say

    from . import run

    with ExitStack() as stack:
        subject = stack.enter_context(open_policy(policy, env))
        if isinstance(subject, FunctionPolicy):
            raise InputError(f"{policy} is a function, which has no values to make a map from. Import its network.")
        if frames:
            recording = open_recording(frames)
            sights, rate, source = run.recorded(recording), recording.rate or 15, frames.resolve().name
            steps = min(steps, max(1, (recording.length or skip + steps) - skip))
        else:
            [world] = stack.enter_context(open_worlds(choose(subject.spec, env), 1))
            sights, rate, source = run.played(subject, world, seed_range(seed, 1)[0]), world.rate, world.spec.summary
        say(f"Explaining {subject.name} in {source}")
        with Bar("Explaining", steps) as bar:
            result = run.explain(
                subject,
                sights,
                out,
                steps=steps,
                skip=skip,
                rate=rate,
                source=source,
                watch=lambda done: bar.show(done, done, f"{done:,}/{steps:,} frames"),
            )
    _print_scores(result)
    say(f"Frames scored: {result.scored} of {result.frames}. Each pair is with a blurred and a flat fill.")
    say(f"Video: {out.resolve() / 'explain.webm'}\nPage: {out.resolve() / 'explain.html'}")


def _print_scores(result: "Explanation") -> None:
    from rich.box import SIMPLE_HEAD
    from rich.table import Table

    from attnpolicy.terminal import console

    titles = "Map", "Verdict", "Deletion\n(low is good)", "Insertion\n(high is good)", "Like a\nrandom head's", "Kept"
    table = Table(*titles, box=SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in result.maps:
        areas = (" / ".join(f"{area:z.2f}" for area in test.area.values()) for test in (row.deletion, row.insertion))
        same = "-" if row.random_head is None else f"{row.random_head:z.2f}"
        table.add_row(
            row.kind, row.verdict or "baseline", *areas, same, f"{row.kept:.0%}", style=None if row.verdict else "dim"
        )
    console.print(table)
