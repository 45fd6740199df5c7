"""The progress bar of a training run."""

from attnpolicy.terminal import Bar, say

from .trainer import Watcher


class TrainingBar(Bar, Watcher):
    """Steps done, the latest games' score, speed and time left."""

    def __init__(self, steps: int) -> None:
        super().__init__("Training", steps)
        self._steps = steps

    def note(self, text: str) -> None:
        say(text)

    def advance(self, step: int, score: float | None) -> None:
        shown = "no game finished" if score is None else f"score {score:+.1f}"
        self.show(step, step, f"{step:,}/{self._steps:,} steps, {shown}")
