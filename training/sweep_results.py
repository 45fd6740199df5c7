"""What a sweep keeps of each run: the run's folder, with `result.json` in it."""

from pathlib import Path

from pydantic import Field

from attnpolicy.errors import InputError
from attnpolicy.files import write_text
from attnpolicy.jobs.job import Files, Message, write_files
from attnpolicy.spec import Stored

from .recipes import Plan, differences

RESULT = "result.json"


class Result(Stored):
    plan: Plan
    finished: bool = False
    step: int = 0  # above 0, the folder has a checkpoint
    seconds: float = 0
    device: str = ""
    resumed: int = 0  # how often it went on from a checkpoint
    training: dict[int, float] = Field(default_factory=dict)  # the mean score of the latest training games, by step
    evaluations: dict[int, tuple[float, ...]] = Field(default_factory=dict)  # each game's score, by step

    @property
    def scores(self) -> tuple[float, ...]:
        return self.evaluations[max(self.evaluations)]


class Advance(Message):
    """A run's news. With a result, `files` is its whole folder."""

    step: int
    result: Result | None = None
    files: Files = Field(default_factory=dict)


def read_result(folder: Path, plan: Plan) -> Result:
    """What is done of a run. A folder that holds anything else is refused, and so is never overwritten."""
    if not (folder / RESULT).exists():
        if folder_files(folder):
            raise InputError(f"{folder} holds files that no sweep made. Move it away, or choose another --out.")
        return Result(plan=plan)
    result = Result.from_json((folder / RESULT).read_bytes(), str(folder / RESULT))
    if changes := differences(result.plan, plan):
        raise InputError(
            f"{folder} holds a run with other settings: {changes}. "
            "Choose another --out, give the agent another name, or remove its folder."
        )
    return result


def folder_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("[!.]*") if path.is_file() and path.name != RESULT]


def write_result(folder: Path, result: Result, files: Files) -> None:
    """The result comes last, so that it never speaks of files that are not there."""
    if not (folder / RESULT).exists():
        write_text(folder / RESULT, Result(plan=result.plan).model_dump_json())
    write_files(folder, {Path(name).name: data for name, data in files.items()})
    write_text(folder / RESULT, result.model_dump_json() + "\n")
