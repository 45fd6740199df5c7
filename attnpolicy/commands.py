"""What `demo`, `inspect`, `play` and `test` do."""

import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, NamedTuple

from rich.box import SIMPLE_HEAD
from rich.table import Column, Table
from rich.text import Text

import attnpolicy
from attnpolicy.envs import choose, open_worlds
from attnpolicy.errors import ServerError
from attnpolicy.frames import Pixels
from attnpolicy.pictures import fit, overlay, require_video_name, write_video
from attnpolicy.policy import Policy
from attnpolicy.rollout import WORLDS, Game, rollout, seed_range
from attnpolicy.terminal import GamesBar, console, say

if TYPE_CHECKING:
    from attnpolicy.robustness.report import Report

COLOURS = {"pass": "green", "fail": "red", "inconclusive": "yellow"}


class Setting(NamedTuple):
    """Where and how much to play, as the options of `play` and `test` say it."""

    env: str | None = None
    max_steps: int | None = None
    sticky_actions: float | None = None
    episodes: int = 1
    seed: int = 0

    def options(self) -> list[str]:
        given = {name: value for name, value in self._asdict().items() if value is not None}
        return [word for name, value in given.items() for word in (f"--{name.replace('_', '-')}", str(value))]


def open_policy(name: str) -> Policy:
    if not name.startswith(("grpc://", "grpcs://")):
        return attnpolicy.load(name)
    policy = attnpolicy.connect(name)
    policy.pin()  # a reload must not mix two versions' games into one result
    return policy


def inspect(name: str, as_json: bool) -> None:
    with open_policy(name) as policy:
        spec, frames = policy.spec, policy.spec.frames
    if as_json:
        print(spec.model_dump_json(indent=2))
        return
    rows = {
        "Policy": f"{policy.name}, version {policy.version} (format {spec.version})",
        "Frames": f"{frames.width} wide, {frames.height} high, {frames.colour}, by {frames.resize}",
        "Stack": f"{frames.stack} frames, oldest first; padding: {frames.padding}",
        "Actions": ", ".join(f"{index} {action}" for index, action in enumerate(spec.actions)),
        "Saliency": "attention" if spec.attention else "none",
        "Environment": spec.env.summary if spec.env else "none",
    }
    if spec.state_size:
        rows["State"] = f"recurrent, {spec.state_size:,} numbers"
    if check := spec.int8:
        rows["Arithmetic"] = f"int8, with {check.retention:.0%} of the fp32 score over {check.episodes} episodes"
    if made := spec.provenance:
        rows["Trained"] = f"{made.steps:,} steps, on the {made.device}, by attnpolicy {made.attnpolicy}"
        rows["Command"] = made.command
    for label, text in rows.items():
        say(f"{label:<13}{text}")


def play(name: str, setting: Setting, video: Path | None) -> None:
    games = [Game(seed) for seed in seed_range(setting.seed, setting.episodes)]
    if video:
        require_video_name(video)
    scores: list[float] = []

    def first_game() -> Iterator[Pixels]:
        """Play all the games, and yield the first one's pictures if they are wanted."""
        for steps in rollout(policy, worlds, games):
            bar.watch(steps)
            for step in steps:
                if video and step.game is games[0]:
                    frame = fit(step.frame, 210 if video.suffix.lower() == ".gif" else 420)
                    yield frame if step.decision.saliency is None else overlay(frame, step.decision.saliency)
                if step.last:
                    scores.append(step.score)
                    cut = ", truncated" if step.truncated else ""
                    say(f"Seed {step.game.seed}: {step.score:+g} in {step.index:,} steps{cut}")

    with open_policy(name) as policy:
        env = choose(policy.spec, setting.env, setting.max_steps, sticky_actions=setting.sticky_actions)
        games[0].saliency = "attention" if video and policy.spec.attention else None
        with open_worlds(env, min(WORLDS, len(games))) as worlds, GamesBar("Playing", len(games)) as bar:
            say(f"Playing {policy.name} in {env.summary}")
            if video:
                write_video(video, first_game(), worlds[0].rate)
            else:
                list(first_game())
    say(f"Mean score {fmean(scores):+.2f} over {len(scores)} episode{'s' * (len(scores) > 1)}", "bold")
    if video:
        say(f"Video: {video}")


def test(name: str, setting: Setting, suite_name: str, threshold: float, out: Path, rerun_as: str | None = None) -> str:
    """Test, print the table, write the report, and return the verdict."""
    from attnpolicy.robustness.harness import env_to_test, run_suite
    from attnpolicy.robustness.suites import find_suite

    suite = find_suite(suite_name)
    with open_policy(name) as policy:
        env = env_to_test(policy.spec, setting.env, setting.max_steps, setting.sticky_actions)
        out.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=out).close()  # a folder that cannot be written should not cost a whole run
        say(f"Testing {policy.name} in {env.summary}: suite {suite.name}, {setting.episodes} episodes a condition")
        with GamesBar("Testing", (len(suite.conditions) + 2) * setting.episodes) as bar:  # with clean and random play
            report = run_suite(
                policy,
                suite,
                env=env,
                episodes=setting.episodes,
                seed=setting.seed,
                threshold=threshold,
                watch=bar.watch,
            )
    words = ["attnpolicy", "test", rerun_as or name, "--suite", suite_name, "--threshold", str(threshold)]
    page = report.changed(command=shlex.join(words + setting.options())).write(out)
    _print_report(report)
    say(f"Report: {page.resolve()}")
    return report.verdict


def _print_report(report: "Report") -> None:
    figures = (Column(title, justify="right") for title in ("Mean return", "Retention", "95% interval"))
    table = Table("Condition", "Verdict", *figures, box=SIMPLE_HEAD)
    for index, condition in enumerate(report.conditions):
        table.add_row(
            condition.name,
            Text(condition.verdict, COLOURS[condition.verdict]),
            f"{condition.mean:+.1f}",
            "-" if condition.retention is None else f"{condition.retention:.0%}",
            "{:.0%} to {:.0%}".format(*condition.interval) if index and condition.interval else "-",
        )
    table.add_row("random play", "", f"{fmean(report.random_returns):+.1f}", style="dim")
    console.print(table)
    for condition in report.conditions:
        if condition.verdict != "pass":
            say(f"{condition.name}: {condition.reason}")
        if cut := sum(condition.truncated):
            say(f"{condition.name}: {cut} of {len(condition.truncated)} episodes were truncated before their end.")
    say(f"Verdict: {report.verdict}, at a threshold of {report.threshold:.0%}", f"bold {COLOURS[report.verdict]}")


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
        test(address, Setting(episodes=5), "paper", 0.8, out, rerun_as="pong")
