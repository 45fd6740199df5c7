"""How a training run shows itself on the command line."""

import signal
from contextlib import ExitStack
from threading import Event

from attnpolicy.terminal import Bar, say

from .trainer import Watcher


class TrainingBar(Watcher):
    """Steps done, the latest games' score, speed and time left.

    While it shows, Ctrl-C and SIGTERM only set `stop`, so that the run can save between two updates.
    """

    def __init__(self, scored: bool = True) -> None:
        self.stop, self._scored, self._showing = Event(), scored, ExitStack()

    def begin(self, title: str, steps: int) -> None:
        say(title)
        self._steps, self._bar = steps, self._showing.enter_context(Bar("Training", steps))
        for number in (signal.SIGINT, signal.SIGTERM):
            self._showing.callback(signal.signal, number, signal.signal(number, lambda *_: self.stop.set()))

    def note(self, text: str) -> None:
        say(text)

    def advance(self, step: int, score: float | None) -> None:
        shown = ", no game finished" if score is None else f", score {score:+.1f}"
        self._bar.show(step, step, f"{step:,}/{self._steps:,} steps{shown * self._scored}")

    def end(self) -> None:
        self._showing.close()
