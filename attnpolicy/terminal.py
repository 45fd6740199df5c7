"""What the command line prints. Users' text is never read as markup."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

if TYPE_CHECKING:
    from attnpolicy.rollout import Step

console = Console(markup=False, highlight=False, emoji=False)

LOG_SECONDS = 10  # between progress lines, where the output is not a terminal


def printable(text: str) -> str:
    """Spell out control characters, which would steer a terminal or break an XML file."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


def say(text: str, style: str | None = None) -> None:
    """Print a line whole, so that paths and commands can be copied."""
    console.print(printable(text), style=style, soft_wrap=True)


class Bar:
    """A progress bar on a terminal, and a line now and then in a log."""

    def __init__(self, title: str, total: int, unit: str) -> None:
        self._title, self._total, self._unit = title, total, unit
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(None),
            TextColumn("{task.fields[status]}", markup=False),
            TimeRemainingColumn(compact=True),
            console=console,
            transient=True,
            refresh_per_second=4,
            speed_estimate_period=60,
            disable=not console.is_terminal,
        )
        self._task = self._progress.add_task(title, total=total, status="starting")
        self._first: tuple[float, float] | None = None
        self._drawn, self._logged = 0.0, time.monotonic()

    def show(self, done: float, status: str, steps: float | None = None) -> None:
        """`done` counts towards the total. The speed is that of `steps`, where they are not the unit."""
        now, steps = time.monotonic(), done if steps is None else steps
        if self._first is None:
            self._first = now, steps
            self._progress.reset(self._task, completed=int(done))
        elif now - self._drawn > 0.2:
            self._drawn = now
            speed = (steps - self._first[1]) / max(now - self._first[0], 1e-9)
            status = f"{int(done):,}/{self._total:,} {self._unit}, {status}, {speed:,.0f} steps/s"
            self._progress.update(self._task, completed=done, status=status)
            if not console.is_terminal and now - self._logged > LOG_SECONDS:
                self._logged, left = now, self._progress.tasks[0].time_remaining
                say(f"{self._title}: {status}" + ("" if left is None else f", {left // 60:.0f}:{left % 60:02.0f} left"))

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *error: object) -> None:
        if console.is_terminal:
            self._progress.stop()


class GamesBar(Bar):
    """Progress through a number of games, fed with the rollout loop's steps."""

    def __init__(self, title: str, games: int) -> None:
        super().__init__(title, games, "games")
        self._steps = self._ended = 0

    def watch(self, steps: Sequence["Step"]) -> None:
        self._steps += len(steps)
        self._ended += sum(step.last for step in steps)
        self.show(self._ended, f"{self._steps:,} steps", self._steps)
