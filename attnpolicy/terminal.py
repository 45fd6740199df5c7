"""What the command line prints. Users' text is never read as markup."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

if TYPE_CHECKING:
    from attnpolicy.rollout import Step

console = Console(markup=False, highlight=False, emoji=False)

USUAL_GAME = 3000  # steps, until one has ended
LOG_SECONDS = 10  # between progress lines, where the output is not a terminal


def printable(text: str) -> str:
    """Spell out control characters, which would steer a terminal or break an XML file."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


def say(text: str, style: str | None = None) -> None:
    """Print a line whole, so that paths and commands can be copied."""
    console.print(printable(text), style=style, soft_wrap=True)


class Bar:
    """A progress bar on a terminal, and a line now and then in a log. A quiet one shows neither."""

    def __init__(self, title: str, total: int | None, quiet: bool = False) -> None:
        self._title, self._quiet = printable(title), quiet
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(None),
            TextColumn("{task.fields[status]}", markup=False),
            TimeRemainingColumn(compact=True),
            console=console,
            transient=True,
            refresh_per_second=4,
            speed_estimate_period=60,
            disable=quiet or not console.is_terminal,
        )
        self._task = self._progress.add_task(self._title, total=total, status="starting")
        self._first: tuple[float, float] | None = None
        self._drawn, self._logged = 0.0, time.monotonic()

    def show(self, done: float, steps: int, status: str) -> None:
        """`done` counts towards the total. `steps` gives the speed."""
        now = time.monotonic()
        if self._first is None:
            self._first = now, steps
            self._progress.reset(self._task, completed=int(done))
        elif now - self._drawn > 0.2 and not self._quiet:
            self._drawn = now
            speed = (steps - self._first[1]) / max(now - self._first[0], 1e-9)
            status = f"{status}, {speed:,.0f} steps/s"
            self._progress.update(self._task, completed=done, status=status)
            if not console.is_terminal and now - self._logged > LOG_SECONDS:
                self._logged, left = now, self._progress.tasks[0].time_remaining
                say(f"{self._title}: {status}" + ("" if left is None else f", {left // 60:.0f}:{left % 60:02.0f} left"))

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._progress.disable:
            self._progress.stop()


class GamesBar(Bar):
    """Progress through a number of games, fed with the rollout loop's steps."""

    def __init__(self, title: str, games: int, quiet: bool = False, cap: int = USUAL_GAME) -> None:
        super().__init__(title, games, quiet)
        self._games, self._usual = games, min(cap, USUAL_GAME)
        self._steps = self._ended = self._longest = 0
        self._done = 0.0

    def watch(self, steps: Sequence["Step"]) -> None:
        if self._quiet:
            return
        self._steps += len(steps)
        self._ended += sum(step.last for step in steps)
        self._longest = max(self._longest, *(step.index for step in steps if step.last), 0)
        # Games run side by side and end together, so those under way count by a guess of their length.
        under_way = sum(min(0.95, step.index / (self._longest or self._usual)) for step in steps if not step.last)
        self._advance(self._ended + under_way)

    def count(self, steps: int, lengths: Sequence[int]) -> None:
        """Add steps that other processes made, and the lengths of the games that they ended."""
        self._steps += steps
        self._ended += len(lengths)
        self._longest = max(self._longest, *lengths, 0)
        self._advance(max(self._ended, min(0.95 * self._games, self._steps / (self._longest or self._usual))))

    def _advance(self, done: float) -> None:
        self._done = max(self._done, done)
        self.show(self._done, self._steps, f"{self._ended}/{self._games} games, {self._steps:,} steps")
