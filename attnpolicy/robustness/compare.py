"""Set policies' results side by side, and find the conditions in which one is significantly worse than the first."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean

import numpy as np

from attnpolicy.errors import InputError
from attnpolicy.spec import Settings, Stored

from .compare_inputs import Run, Side, read_side, require_alike
from .compare_statistics import Estimates, Samples, p_values
from .report import Report
from .scores import caveats, human_iqm, references
from .statistics import Verdict

ALPHA = 0.05
MIN_ALPHA = 0.001  # ten in the shuffles
ALL_GAMES = "all games"


class Cell(Settings):
    """One side's result in one row. The baseline's has no `change` or `p_value`."""

    figure: float | None = None  # the mean return, the agreement, or over all games the human-normalised IQM
    interval: tuple[float, float] | None = None  # of an IQM
    retention: float | None = None
    change: float | None = None
    p_value: float | None = None  # of a drop, allowing for every other row and candidate
    regression: bool = False


class Row(Settings):
    game: str
    condition: str
    recorded: bool = False
    cells: tuple[Cell, ...]  # the baseline's first


class Comparison(Stored):
    verdict: Verdict
    sides: tuple[str, ...]
    alpha: float
    margin: float
    rows: tuple[Row, ...]
    notes: tuple[str, ...]
    gaps: tuple[str, ...]  # what could not be tested, which rules out a pass

    @property
    def regressions(self) -> list[str]:
        return [
            f"{side} is worse in {row.game}, {row.condition} (p = {cell.p_value:.2g})."
            for row in self.rows
            for side, cell in zip(self.sides, row.cells, strict=True)
            if cell.regression
        ]


def compare(*given: Path | str | Report | Iterable[Report], alpha: float = ALPHA, margin: float = 0.0) -> Comparison:
    """Compare each later side with the first. The chance of any false alarm is at most `alpha`.

    A drop counts only if it is shown to exceed `margin`: a share of the baseline's clean lead over random play.
    """
    if not (given and MIN_ALPHA <= alpha <= 0.5 and 0 <= margin <= 1):
        raise InputError(f"Give a baseline, an alpha from {MIN_ALPHA} to 0.5, and a margin from 0 to 1: for 5%, 0.05.")
    names = [str(side) if isinstance(side, Path | str) else f"side {at + 1}" for at, side in enumerate(given)]
    sides, candidates = [read_side(side) for side in given], len(given) - 1
    notes: list[str] = []
    gaps: list[str] = []
    columns = [_figures(side) for side in sides]
    _add_iqms(sides, columns, notes)
    for name, side, cells in zip(names[1:], sides[1:], columns[1:], strict=True):
        if not side.keys() & sides[0].keys():
            raise InputError(
                f"{names[0]} is about {_some(sides[0])}, but {name} is about {_some(side)}. Test both on one."
            )
        tested = _Test(sides[0], side, margin, alpha / candidates)
        notes += (f"{name}: {note}" for note in tested.notes)
        gaps += (f"{name}: {gap}" for gap in tested.gaps)
        for key, p_value in tested.p_values.items():
            old, new = columns[0].get(key, Cell()), cells.get(key, Cell())
            change = None if old.figure is None or new.figure is None else new.figure - old.figure
            p_value = min(1.0, candidates * p_value)
            cells[key] = new.changed(change=change, p_value=p_value, regression=p_value <= alpha)
    recorded = {game for side in sides for game, runs in side.items() if _recorded(runs[0])}
    keys = dict.fromkeys(key for cells in columns for key in cells)
    games = [*dict.fromkeys(game for side in sides for game in side), ALL_GAMES]
    rows = tuple(
        Row(
            game=key[0], condition=key[1], recorded=key[0] in recorded, cells=tuple(c.get(key, Cell()) for c in columns)
        )
        for key in sorted(keys, key=lambda key: games.index(key[0]))
    )
    worse = any(cell.regression for row in rows for cell in row.cells)
    verdict: Verdict = "fail" if worse else "inconclusive" if gaps else "pass"
    return Comparison(
        verdict=verdict, sides=tuple(names), alpha=alpha, margin=margin, rows=rows, notes=tuple(notes), gaps=tuple(gaps)
    )


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:5]) + (f" and {len(listed) - 5} more" if listed[5:] else "")


def _recorded(run: Run) -> bool:
    return bool(run.report and run.report.recording)


def _figures(side: Side) -> dict[tuple[str, str], Cell]:
    cells = {}
    for game, runs in side.items():
        results = [run.results for run in runs]
        for name in runs[0].returns:
            if _recorded(runs[0]):
                cells[game, name] = Cell(figure=results[0][name].agreement)
                continue
            kept = [share for result in results if result and (share := result[name].retention) is not None]
            retention = fmean(kept) if len(kept) == len(runs) and name != "clean" else None
            cells[game, name] = Cell(figure=fmean(fmean(run.returns[name]) for run in runs), retention=retention)
    return cells


def _add_iqms(sides: Sequence[Side], columns: Sequence[dict[tuple[str, str], Cell]], notes: list[str]) -> None:
    games = [game for game in references() if all(game in side and not _recorded(side[game][0]) for side in sides)]
    if len(games) < 2:
        if all(len(side) > 1 for side in sides):
            notes.append("There is no IQM, which needs two Atari games with human scores on every side.")
        return
    for side, cells in zip(sides, columns, strict=True):
        for name in side[games[0]][0].returns:
            if all(name in side[game][0].returns for game in games):
                figure, interval = human_iqm({game: [run.returns[name] for run in side[game]] for game in games})
                cells[ALL_GAMES, name] = Cell(figure=figure, interval=interval)
    if others := {game for side in sides for game in side} - {*games}:
        notes.append(f"The IQM leaves out {_some(sorted(others))}, for want of a human score or of a side's result.")
    runs = [side[game] for side in sides for game in games]
    notes += caveats(map(len, runs), (of_game[0].report.env for of_game in runs if of_game[0].report))


class _Test:
    """One candidate against the baseline."""

    def __init__(self, baseline: Side, candidate: Side, margin: float, alpha: float) -> None:
        self.notes: list[str] = []
        self.gaps: list[str] = []
        self._margin = margin
        games: dict[str, tuple[list[str], Samples | Estimates]] = {}
        if missing := [game for game in baseline if game not in candidate]:
            self.gaps.append(f"there is no result for {_some(missing)}.")
        for game in (game for game in baseline if game in candidate):
            before, after = baseline[game], candidate[game]
            require_alike(before[0], after[0])
            names = [name for name in before[0].returns if name in after[0].returns]
            if _recorded(before[0]):
                old, new = before[0].results, after[0].results
                names = [name for name in names if name != "clean" and old[name].interval and new[name].interval]
            if lacking := [name for name in before[0].returns if name not in (*names, "clean")]:
                self.gaps.append(f"{game} has no figure to compare for {_some(lacking)}.")
            if names:
                gather = self._estimates if _recorded(before[0]) else self._samples
                games[game] = names, gather(game, names, before, after)
        if few := [game for game, (_, data) in games.items() if data.arrangements * alpha < 1]:
            self.gaps.append(f"there are too few episodes or runs for any drop in {_some(few)} to be significant.")
        each, overall = p_values(list(games.values()))
        by_game = {**dict(zip(games, each, strict=True)), ALL_GAMES: overall}
        self.p_values = {(game, name): p_value for game, found in by_game.items() for name, p_value in found.items()}

    def _estimates(self, game: str, names: list[str], before: list[Run], after: list[Run]) -> Estimates:
        sides = before[0].results, after[0].results
        for results in sides:
            if results["clean"].verdict != "pass":
                self.gaps.append(f"{game}: {results['clean'].reason}")
        old, new = (np.array([(side[n].agreement, *(side[n].interval or ())) for n in names]) for side in sides)
        return Estimates(old, new + self._margin)

    def _samples(self, game: str, names: list[str], before: list[Run], after: list[Run]) -> Samples:
        first, second = before[0].report, after[0].report
        random = fmean(first.random_returns or [0]) if first else references().get(game, [0.0])[0]
        allowance = self._margin * abs(fmean(fmean(run.returns["clean"]) for run in before) - random)
        if bool(first) != bool(second):
            self.notes.append(f"a table does not say how {game} was played, so that is not checked.")
        if not (first and second and len(before) == len(after) == 1):
            old, new = (np.array([[fmean(run.returns[n]) for n in names] for run in runs]) for runs in (before, after))
            return Samples(old, new + allowance, paired=False)
        old, new = (np.array([runs[0].returns[name] for name in names]).T for runs in (before, after))
        shared, rows, other_rows = np.intersect1d(first.seeds, second.seeds, return_indices=True)
        if 2 * len(shared) <= min(len(old), len(new)):
            self.notes.append(f"{game} was played on other seeds. The same seeds would show smaller drops.")
            return Samples(old, new + allowance, paired=False)
        if len(shared) < max(len(old), len(new)):
            self.notes.append(f"the test of {game} uses the {len(shared)} seeds that both sides played.")
        return Samples(old[rows], new[other_rows] + allowance, paired=True)
