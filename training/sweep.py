"""A whole sweep: train what is not done yet, and sum up."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from attnpolicy.errors import InputError, UnknownNameError
from attnpolicy.importing.graphs import as_one_file
from attnpolicy.jobs.code import Code
from attnpolicy.jobs.job import Errand, Files, Job, Send, write_files
from attnpolicy.jobs.pool import Pool, check_pool, open_pool
from attnpolicy.terminal import Bar, say

from .locks import holding
from .settings import DEVICES
from .sweep_files import Run, Sweep, require_games
from .sweep_results import Advance, Result, folder_files, read_result, write_result
from .sweep_summary import Summary, summarise

BACKUP_SECONDS = 600  # between the checkpoints that a long run sends home


class Training(Job):
    before: Result
    files: Files  # the run's folder so far
    saliency: bytes | None  # the recipe's `network.saliency_model`
    device: str
    backup_seconds: float

    def work(self, scratch: Path, send: Send) -> None:
        from .sweep_worker import train_run

        folder = scratch / f"seed-{self.before.plan.seed}"  # a policy file's provenance names its folder
        write_files(folder, self.files)
        train_run(self.before, folder, self.device, self.saliency, self.backup_seconds, send)


@dataclass(eq=False)
class _Entry(Errand):
    run: Run
    folder: Path
    result: Result
    device: str = "cpu"
    advance: Callable[["_Entry", int], None] = lambda *_: None
    error: str | None = None

    def job(self) -> Training | None:
        if self.result.finished:
            return None
        files = {path.name: path.read_bytes() for path in folder_files(self.folder) if self.result.step}
        model = self.run.plan.recipe.network.saliency_model
        return Training(
            before=self.result,
            files=files,
            saliency=as_one_file(Path(model).expanduser()) if model else None,
            device=self.device,
            backup_seconds=BACKUP_SECONDS,
        )

    def hear(self, message: bytes) -> None:
        news = Advance.model_validate_json(message)
        if news.result:
            write_result(self.folder, news.result, news.files)
            self.result = news.result
        self.advance(self, news.step)


def _own_gpus() -> int:
    import torch

    return torch.cuda.device_count()


def run_sweep(
    sweep: Sweep,
    out: Path | str,
    *,
    workers: int | None = None,
    cluster: str | None = None,
    device: str = "auto",
    quiet: bool = True,
) -> Summary:
    """Train every run that `out` lacks, and write the summary there, even of a sweep that is cut short.

    A run that fails does not stop the others. The summary lists it under `missing`, and the next call tries it again.
    """
    check_pool(workers, cluster)
    if device not in DEVICES:
        raise UnknownNameError("device", device, DEVICES)
    out, note = Path(out), (lambda _: None) if quiet else say
    with holding(out, "Another sweep is running"):
        entries = [_Entry(run, out / run.folder, read_result(out / run.folder, run.plan)) for run in sweep.runs]
        left = [entry for entry in entries if not entry.result.finished]
        note(f"Sweep {sweep.name}: {len(entries) - len(left):,} of {len(entries):,} runs are done")
        require_games(entry.run for entry in left)
        try:
            if left:
                gpus = _own_gpus() if cluster is None and device != "cpu" else 0
                count = workers or max(1, gpus * sweep.runs_per_gpu) if cluster is None else None
                with open_pool(count, cluster, note, gpus=gpus) as pool:
                    _train(sweep, left, pool, device, quiet)
        finally:
            summary = summarise(sweep, [(entry.run, entry.result, entry.error) for entry in entries])
            if len(summary.missing) < len(entries):
                summary.write(out)
    return summary


def _train(sweep: Sweep, entries: Sequence[_Entry], pool: Pool, device: str, quiet: bool) -> None:
    room = pool.room()
    if device == "cuda" and not room.gpus:
        cure = "Install a CUDA build of PyTorch" if pool.local else "Start workers with --resources GPU=1"
        raise InputError(f"There is no GPU to train on. {cure}, or pass --device cpu.")
    per_gpu = sweep.runs_per_gpu if room.gpus and device != "cpu" else 0
    if not quiet:
        where = f"{room.gpus} GPU{'s' * (room.gpus > 1)}" if per_gpu else "the CPU"
        at_once = min(room.jobs, room.gpus * per_gpu) if per_gpu and not pool.local else room.jobs
        say(f"Training {len(entries):,}, {at_once} at a time, on {where}")
    steps = Counter({entry: entry.result.step for entry in entries})
    ended = 0

    def advance(entry: _Entry, step: int) -> None:
        steps[entry] = max(steps[entry], step)
        bar.show(steps.total(), steps.total(), f"{ended:,}/{len(entries):,} runs, {steps.total():,} steps")

    for entry in entries:
        entry.device, entry.advance = "cuda" if per_gpu else "cpu", advance
    with (
        Bar("Sweep", sum(entry.run.plan.recipe.steps for entry in entries), quiet) as bar,
        closing(pool.run(entries, Code.of(sweep.modules), per_gpu)) as endings,
    ):
        for entry, error in endings:
            ended += 1
            entry.error = str(error) if error and not entry.result.finished else None
            if not quiet:
                said = entry.error or f"{fmean(entry.result.scores):+,.1f}"
                say(f"[{ended}/{len(entries)}] {entry.run}: {said}", "red" if entry.error else None)
