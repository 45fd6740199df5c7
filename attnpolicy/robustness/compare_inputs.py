"""The sides of a comparison: reports or tables of scores, gathered by game and checked for being alike."""

import csv
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from io import StringIO
from pathlib import Path, PureWindowsPath
from typing import Any
from unicodedata import normalize

from attnpolicy.errors import InputError

from .perturbations import PerturbationSpec
from .report import ConditionResult, Report
from .scores import rom_id

MAX_BYTES = 2**28
MAX_RUNS = 20_000
COLUMNS = {"game", "score"}
LABELS = {"seed", "run"}


@dataclass(frozen=True)
class Run:
    """One policy in one game or on one recording. A row of a table is a run with a single clean score."""

    source: str
    returns: Mapping[str, tuple[float, ...]]  # by condition
    report: Report | None = None

    @property
    def results(self) -> dict[str, ConditionResult]:
        return {result.name: result for result in self.report.conditions} if self.report else {}


Side = dict[str, list[Run]]  # by game


def read_side(given: Path | str | Report | Iterable[Report]) -> Side:
    """Read a report, a folder with reports at any depth, or a CSV file with the columns `game` and `score`."""
    if not isinstance(given, Path | str):
        reports = [given] if isinstance(given, Report) else given
        return _gather((f"The report on {report.policy}", report) for report in reports)
    path = Path(given).expanduser()
    if path.suffix.lower() == ".csv" and path.is_file():
        return _read_table(path)
    if path.is_file():
        files = [path.with_suffix(".json") if path.name == "report.html" else path]
    else:
        files = [path / "report.json"] if (path / "report.json").is_file() else sorted(path.rglob("report.json"))
    if not files:
        raise InputError(
            f"There is no report at {path}. Name a folder that `attnpolicy test --out` wrote, or a CSV file."
        )
    return _gather((str(file), Report.from_json(_bytes(file), str(file))) for file in files)


def _bytes(path: Path) -> bytes:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES >> 20} MB, which is too large for a report or a table of scores.")
    return path.read_bytes()


def _gather(reports: Iterable[tuple[str, Report]]) -> Side:
    side: Side = {}
    for source, report in reports:
        run = Run(source, {result.name: result.returns for result in report.conditions}, report)
        if report.recording:
            game = PureWindowsPath(report.recording.path).name  # which parts at either kind of slash
        elif report.env and report.seeds and {len(row) for row in run.returns.values()} == {len(set(report.seeds))}:
            game = (report.env.atari and rom_id(report.env.id)) or report.env.id
        else:
            raise InputError(f"{source} is damaged: it does not have a return for each seed in each condition.")
        if "clean" not in run.returns or len(run.returns) < len(report.conditions):
            raise InputError(f"{source} is damaged: it needs the condition `clean`, and a name for each of the others.")
        for other in side.setdefault(game, [])[:1]:
            if report.recording or run.returns.keys() != other.returns.keys():
                raise InputError(
                    f"{other.source} and {source} are both about {game}, but are not runs of one suite of games. "
                    "Keep one of them in the folder."
                )
            require_alike(other, run)
        side[game].append(run)
    if not side:
        raise InputError("There are no reports to compare.")
    return side


def _read_table(path: Path) -> Side:
    side: Side = {}
    labelled = set()
    try:
        reader = csv.reader(
            StringIO(normalize("NFKC", _bytes(path).decode("utf-8-sig")), newline=""), skipinitialspace=True
        )
        rows = (row for row in reader if any(map(str.strip, row)))
        header = [name.strip().lower() for name in next(rows, [])]
        if not COLUMNS <= set(header) <= COLUMNS | LABELS | {""} or any(header.count(name) > 1 for name in COLUMNS):
            raise InputError(
                f"{path} begins {','.join(header)[:100]!r}. It needs the columns game and score, parted by commas, "
                "and may have seed or run. Give each agent a file of its own."
            )
        for count, row in enumerate(rows):
            where, cells = f"{path}, line {reader.line_num}", dict(zip(header, map(str.strip, row), strict=False))
            score = _number(cells.get("score", ""))
            if len(row) != len(header) or score is None or not cells["game"]:
                raise InputError(f"{where}: {','.join(row)[:100]!r} is not a game with a score written like 1234.5.")
            game, label = (
                rom_id(cells["game"]) or cells["game"],
                tuple(cells[name] for name in header if name in LABELS),
            )
            if label and (game, label) in labelled:
                raise InputError(f"{where} repeats the run {' '.join(label)} of {game}. Give each run one row.")
            if count == MAX_RUNS:
                raise InputError(f"{path} has over {MAX_RUNS:,} rows. Give each run one row, with its mean score.")
            labelled.add((game, label))
            side.setdefault(game, []).append(Run(str(path), {"clean": (score,)}))
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path} cannot be read ({error}). Save it as CSV in UTF-8.") from None
    if not side:
        raise InputError(f"{path} has no scores.")
    return side


def _number(text: str) -> float | None:
    try:
        return number if math.isfinite(number := float(text)) else None
    except ValueError:
        return None


def _setting(report: Report) -> dict[str, Any]:
    if report.recording:
        return report.recording.model_dump(include={"frames", "every"})
    assert report.env is not None
    return {"max_steps": report.env.max_steps, **report.env.options, **dict(report.env.atari or ())}


def _meaning(spec: PerturbationSpec) -> object:
    """A background's folder differs from checkout to checkout, so only its name counts."""
    options = {key: PureWindowsPath(str(value)).name if key == "path" else value for key, value in spec.options.items()}
    return spec.name, spec.strength, spec.window, options, [_meaning(part) for part in spec.parts]


def require_alike(one: Run, other: Run) -> None:
    """Refuse reports whose scores would differ for reasons besides the policy."""
    if one.report is None or other.report is None:
        return
    first, second = _setting(one.report), _setting(other.report)
    found = [
        f"{key} is {first.get(key)} and {second.get(key)}"
        for key in first | second
        if first.get(key) != second.get(key)
    ]
    others = other.results
    for name, a in one.results.items():
        b = others.get(name, a)
        specs = [_meaning(spec) for spec in (a.perturbation, b.perturbation) if spec]  # early reports have none
        if specs[:1] != specs[-1:] or a.env_change != b.env_change:
            found.append(f"the condition {name} is {a.description!r} and {b.description!r}")
    if found:
        raise InputError(
            f"{one.source} and {other.source} cannot be compared: {'; '.join(found[:5])}. Test both in the same way."
        )
