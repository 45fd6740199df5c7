"""What `demo`, `inspect`, `play`, `test` and `replay` do."""

import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from attnpolicy.envs import choose, open_worlds
from attnpolicy.errors import InputError, ServerError
from attnpolicy.frames import Pixels
from attnpolicy.functions import FunctionPolicy
from attnpolicy.pictures import fit, overlay, require_video_name, write_video
from attnpolicy.recordings import write_recording
from attnpolicy.rollout import WORLDS, Game, rollout, seed_range
from attnpolicy.sources import open_policy
from attnpolicy.terminal import GamesBar, say


class Setting(NamedTuple):
    """Where and how much to play, as the options of `play` say it."""

    env: str | None = None
    max_steps: int | None = None
    sticky_actions: float | None = None
    episodes: int = 1
    seed: int = 0


def inspect(name: str, as_json: bool) -> None:
    with open_policy(name) as policy:
        spec, frames = policy.spec, policy.spec.frames
    if isinstance(policy, FunctionPolicy):
        raise InputError(f"{name} is a function, which has no spec. It can be given to `play` and `test`.")
    if as_json:
        print(spec.model_dump_json(indent=2))
        return
    rows = {
        "Policy": f"{policy.name}, version {policy.version} (format {spec.version})",
        "Frames": f"{frames.width} wide, {frames.height} high, {frames.colour}, by {frames.resize}",
        "Stack": f"{frames.stack} frames, oldest first; padding: {frames.padding}",
        "Actions": ", ".join(f"{index} {action}" for index, action in enumerate(spec.actions)),
        "Saliency": f"{'attention, ' * spec.attention}perturbation, sarfa",
        "Environment": spec.env.summary if spec.env else "none",
    }
    if spec.state_size:
        rows["State"] = f"recurrent, {spec.state_size:,} numbers"
    if check := spec.int8:
        rows["Arithmetic"] = f"int8, with {check.retention:.0%} of the fp32 score over {check.episodes} episodes"
    if made := spec.provenance:
        if origin := made.settings.get("imported_from"):
            rows["Imported"] = f"from {origin} ({made.settings.get('format')}), by attnpolicy {made.attnpolicy}"
        else:
            rows["Trained"] = f"{made.steps:,} steps, on the {made.device}, by attnpolicy {made.attnpolicy}"
        rows["Command"] = made.command
    for label, text in rows.items():
        say(f"{label:<13}{text}")


def play(name: str, setting: Setting, video: Path | None, record: Path | None) -> None:
    games = [Game(seed) for seed in seed_range(setting.seed, setting.episodes)]
    if video:
        require_video_name(video)
    scores: list[float] = []

    def first_game() -> Iterator[Pixels]:
        """Play all the games, and yield the first one's pictures if they are wanted."""
        for steps in rollout(policy, worlds, games):
            bar.watch(steps)
            for step in steps:
                if recorder:
                    recorder.add(step.frame, start=step.index == 0, action=step.action, reward=step.reward)
                if video and step.game is games[0]:
                    frame = fit(step.frame, 210 if video.suffix.lower() == ".gif" else 420)
                    yield frame if step.decision.saliency is None else overlay(frame, step.decision.saliency)
                if step.last:
                    scores.append(step.score)
                    cut = ", truncated" if step.truncated else ""
                    say(f"Seed {step.game.seed}: {step.score:+g} in {step.index:,} steps{cut}")

    with open_policy(name, setting.env) as policy:
        env = choose(policy.spec, setting.env, setting.max_steps, sticky_actions=setting.sticky_actions)
        games[0].saliency = "attention" if video and policy.spec.attention else None
        width = 1 if record else min(WORLDS, len(games))  # a recording holds its games one after another
        with (
            open_worlds(env, width) as worlds,
            write_recording(record, worlds[0].rate) if record else nullcontext() as recorder,
            GamesBar("Playing", len(games), cap=env.max_steps) as bar,
        ):
            say(f"Playing {policy.name} in {env.summary}")
            if video:
                write_video(video, first_game(), worlds[0].rate)
            else:
                list(first_game())
    say(f"Mean score {fmean(scores):+.2f} over {len(scores)} episode{'s' * (len(scores) > 1)}", "bold")
    if video:
        say(f"Video: {video}")
    if record:
        say(f"Recording: {record}")


def test(name: str, suite: str | None, out: Path, transfer: list[str], **options: Any) -> str:
    """Test, print the table, write the report, and return the verdict. `options` are those of `run_suite`."""
    from attnpolicy.robustness import journal
    from attnpolicy.robustness.harness import run_suite
    from attnpolicy.robustness.printing import print_report
    from attnpolicy.robustness.suite_files import parse_change

    options["perturb"] = [*options.get("perturb", ()), *map(parse_change, transfer)]
    options.setdefault("command", shlex.join(["attnpolicy", *sys.argv[1:]]))
    try:
        report = run_suite(name, suite, out=out, quiet=False, **options)
    except KeyboardInterrupt:
        if (out / journal.NAME).exists():
            say(f"Interrupted. Finished episodes are kept in {out}, and the same command goes on from there.")
        raise
    print_report(report, out)
    return report.verdict


def replay(path: Path, name: str | None, frames: str | None, imports: list[str], video: Path | None) -> str:
    """Play a case again, and return the verdict."""
    from attnpolicy.robustness.replay import replay

    if video:
        require_video_name(video)
    replayed = replay(path, name, frames=frames, imports=imports)
    case, showing = replayed.case, replayed.showing
    say(f"{case.condition}: {showing.summary}")
    if not replayed.exact:
        cause = (
            "The environment, recording or code has changed"
            if replayed.same_policy
            else "This is another policy version"
        )
        say(f"{cause}. The case recorded: {case.summary}")
    if case.game:
        also = " The clean game is under that too." * (showing.trace.clean < case.game.floor)
        say(f"This case fails with a score under {case.game.floor:+.4g}.{also}")
    if video:
        write_video(video, iter(showing.clip), showing.rate)
        say(f"Video: {video}")
    if not replayed.fails:
        say("It no longer fails.", "bold green")
        return "pass"
    say("The failure is reproduced exactly." if replayed.exact else "It still fails, in another way.", "bold red")
    return "fail"


@contextmanager
def served(*arguments: str) -> Iterator[str]:
    """Run `attnpolicy serve` on a free loopback port in another process, and yield its address."""
    command = [sys.executable, "-P", "-m", "attnpolicy", "serve", *arguments, "--quiet", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8") as server:
        try:
            assert server.stdout is not None
            if not (line := server.stdout.readline()):
                raise ServerError("UNAVAILABLE", "The server did not start; its message is above.")
            yield line.split()[-1]
        finally:
            server.terminate()


def demo(out: Path) -> None:
    with served("pong") as address:
        say(f"Serving the attention agent pong at {address}. Every move below is asked for over gRPC.")
        say("Five games a condition keep this short, but may not settle a verdict: `attnpolicy test pong` plays 25.")
        command = "attnpolicy test pong --suite paper --threshold 0.8 --episodes 5"
        test(address, "paper", out, [], episodes=5, threshold=0.8, cases=0, command=command)
