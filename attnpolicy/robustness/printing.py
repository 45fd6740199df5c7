"""A report on the terminal."""

from pathlib import Path
from statistics import fmean

from rich.box import SIMPLE_HEAD
from rich.table import Column, Table
from rich.text import Text

from attnpolicy.terminal import console, printable, say

from .report import Report
from .statistics import percent

COLOURS = {"pass": "green", "fail": "red", "inconclusive": "yellow"}


def print_report(report: Report, folder: Path) -> None:
    titles = ["Agreement", "95% interval"] if report.recording else ["Mean return", "Retention", "95% interval"]
    figures = (Column(title, justify="right", no_wrap=True) for title in titles)
    table = Table(Column("Condition", overflow="fold"), Column("Verdict", no_wrap=True), *figures, box=SIMPLE_HEAD)
    for index, condition in enumerate(report.conditions):
        table.add_row(
            printable(condition.name),
            Text(condition.verdict, COLOURS[condition.verdict]),
            *([f"{condition.mean:+.1f}"] if condition.returns else []),
            "-" if condition.figure is None else percent(condition.figure),
            " to ".join(map(percent, condition.interval)) if index and condition.interval else "-",
        )
    if report.random_returns:
        table.add_row("random play", "", f"{fmean(report.random_returns):+.1f}", style="dim")
    console.print(table)
    for condition in report.worst_first:
        if condition.verdict == "fail":
            say(report.explain(condition, folder))
        elif condition.verdict != "pass" and (condition.figure is not None or condition.name == "clean"):
            say(f"{condition.name}: {condition.reason}")
    if cut := sum(sum(condition.truncated) for condition in report.conditions):
        say(f"{cut:,} of {len(report.seeds) * len(report.conditions):,} episodes were truncated before their end.")
    for limit in report.limits:
        say(f"Limit of {limit.name}: {limit.summary}")
    for caveat in report.caveats:
        say(caveat)
    own = any(condition.threshold != report.threshold for condition in report.conditions)
    thresholds = "each condition's threshold" if own else f"a threshold of {100 * report.threshold:g}%"
    say(f"Verdict: {report.verdict}, at {thresholds}", f"bold {COLOURS[report.verdict]}")
    say(f"Report: {(folder / 'report.html').resolve()}")
