"""One run of a sweep, in its job's process."""

import time
from pathlib import Path

from attnpolicy.files import write_text
from attnpolicy.jobs.job import Send

from . import runs, trainer
from .devices import choose_device, device_name, tune_process
from .sweep_results import Advance, Result, folder_files

POINTS = 50  # on a curve of training scores
NEWS_SECONDS = 2


class _Reporter(trainer.Watcher):
    def __init__(self, before: Result, folder: Path, backup_seconds: float, send: Send) -> None:
        self._before, self._folder, self._backup_seconds, self._send = before, folder, backup_seconds, send
        self._training = dict(before.training)
        self._told = self._backed_up = time.monotonic()

    def advance(self, step: int, score: float | None) -> None:
        recipe, now = self._before.plan.recipe, time.monotonic()
        if score is not None and (point := min(POINTS, step * POINTS // recipe.steps)):
            self._training.setdefault(point * recipe.steps // POINTS, score)
        # A checkpoint lacks the replay. Until the run has outgrown that, going on without it would be another
        # experiment, so it had better start again.
        if recipe.replay < step < recipe.steps and now - self._backed_up >= self._backup_seconds:
            if (self._folder / runs.CHECKPOINT).exists():
                self.deliver(finished=False)
                self._backed_up = time.monotonic()
        elif now - self._told > NEWS_SECONDS:
            self._told = now
            self._send(Advance(step=step))

    def deliver(self, finished: bool) -> None:
        progress = runs.read_checkpoint(self._folder)[0]
        result = self._before.changed(
            finished=finished,
            step=progress.step,
            seconds=round(progress.seconds, 1),
            training={step: score for step, score in self._training.items() if step <= progress.step},
            evaluations={evaluation.step: evaluation.scores for evaluation in progress.evaluations},
        )
        files = {path.name: path.read_bytes() for path in folder_files(self._folder)}
        self._send(Advance(step=progress.step, result=result, files=files))


def train_run(before: Result, folder: Path, device: str, saliency: bytes | None, backup: float, send: Send) -> None:
    """Train to the end, from the checkpoint in `folder` if there is one."""
    chosen = choose_device(device)
    tune_process()
    write_text(folder / runs.PLAN, before.plan.model_dump_json())
    if saliency is not None:
        (folder / runs.SALIENCY).write_bytes(saliency)
    before = before.changed(device=device_name(chosen), resumed=before.resumed + bool(before.step))
    reporter = _Reporter(before, folder, backup, send)
    trainer.train(before.plan, folder, chosen, resume=True, watcher=reporter)
    reporter.deliver(finished=True)
