"""A sweep's figures: `sweep.json`, and the page that is drawn from it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from statistics import fmean

import numpy as np

from attnpolicy.files import write_text
from attnpolicy.robustness.compare_statistics import Samples, p_values
from attnpolicy.robustness.scores import caveats, human_iqm, pooled_iqm, rom_id
from attnpolicy.spec import Settings, Stored

from .sweep_files import Run, Sweep
from .sweep_results import Result

JSON, PAGE = "sweep.json", "sweep.html"
FEW_SEEDS = 5

ByGame = Mapping[str, Sequence[Result]]
Measure = Callable[[Mapping[str, Sequence[Sequence[float]]]], tuple[float, tuple[float, float] | None]]


class Point(Settings):
    step: int
    figure: float
    interval: tuple[float, float] | None = None


class RunScore(Settings):
    seed: int
    score: float  # the mean of its last evaluation
    folder: str
    seconds: float
    device: str
    resumed: int


class GameScore(Settings):
    runs: tuple[RunScore, ...]
    mean: float
    iqm: float
    interval: tuple[float, float] | None
    training: tuple[Point, ...]  # the runs' mean, from their lowest to their highest
    evaluations: tuple[Point, ...]


class AgentScore(Settings):
    name: str
    recipe: str
    games: dict[str, GameScore]
    iqm: float | None = None  # over the summary's `pooled` games, once each has a run
    interval: tuple[float, float] | None = None
    p_value: float | None = None  # of scoring below the first agent
    training: tuple[Point, ...] = ()
    evaluations: tuple[Point, ...] = ()


class Missing(Settings):
    agent: str
    game: str
    seed: int
    error: str | None  # None for a run that has not had its turn, or was interrupted


class Summary(Stored):
    name: str
    description: str
    attnpolicy: str
    games: tuple[str, ...]
    pooled: tuple[str, ...]  # the games in the agents' IQM
    human_normalised: bool
    agents: tuple[AgentScore, ...]
    missing: tuple[Missing, ...]
    notes: tuple[str, ...]

    @property
    def measure(self) -> str:
        if self.human_normalised:
            return f"Human-normalised IQM over {len(self.pooled)} game{'s' * (len(self.pooled) > 1)}"
        return "IQM of the score"

    def write(self, folder: Path) -> None:
        from .sweep_page import render

        write_text(folder / JSON, self.model_dump_json(indent=1) + "\n")
        write_text(folder / PAGE, render(self))


def _training(result: Result) -> dict[int, Sequence[float]]:
    return {step: [score] for step, score in result.training.items()}


def _evaluations(result: Result) -> dict[int, Sequence[float]]:
    return dict(result.evaluations)


def _curve(
    games: ByGame, scores: Callable[[Result], dict[int, Sequence[float]]], measure: Measure
) -> tuple[Point, ...]:
    """A point for each step at which every run has a score."""
    curves = {game: [scores(result) for result in results] for game, results in games.items()}
    points = []
    for step in sorted(set.intersection(*(set(curve) for each in curves.values() for curve in each))):
        figure, interval = measure({game: [curve[step] for curve in each] for game, each in curves.items()})
        points.append(Point(step=step, figure=figure, interval=interval))
    return tuple(points)


def _mean_and_range(games: Mapping[str, Sequence[Sequence[float]]]) -> tuple[float, tuple[float, float]]:
    means = [fmean(run) for runs in games.values() for run in runs]
    return fmean(means), (min(means), max(means))


def _plain_iqm(games: Mapping[str, Sequence[Sequence[float]]]) -> tuple[float, tuple[float, float] | None]:
    return pooled_iqm(games.values())


def _game(finished: Sequence[tuple[Run, Result]]) -> GameScore:
    results = [result for _, result in finished]
    figure, interval = pooled_iqm([[result.scores for result in results]])
    runs = tuple(
        RunScore(
            seed=run.plan.seed,
            score=fmean(result.scores),
            folder=run.folder.as_posix(),
            **result.model_dump(include={"seconds", "device", "resumed"}),
        )
        for run, result in finished
    )
    return GameScore(
        runs=runs,
        mean=fmean(run.score for run in runs),
        iqm=figure,
        interval=interval,
        training=_curve({"": results}, _training, _mean_and_range),
        evaluations=_curve({"": results}, _evaluations, _mean_and_range),
    )


def _agent(
    first: Run, finished: Mapping[str, Sequence[tuple[Run, Result]]], pooled: Sequence[str], measure: Measure
) -> AgentScore:
    games = {game: _game(runs) for game, runs in finished.items()}
    agent = AgentScore(name=first.agent, recipe=first.plan.name, games=games)
    if not pooled or not games.keys() >= set(pooled):
        return agent
    results = {game: [result for _, result in finished[game]] for game in pooled}
    figure, interval = measure({game: [result.scores for result in each] for game, each in results.items()})
    return agent.changed(
        iqm=figure,
        interval=interval,
        training=_curve(results, _training, measure),
        evaluations=_curve(results, _evaluations, measure),
    )


def _p_value(first: AgentScore, other: AgentScore, games: Sequence[str], others: int) -> float | None:
    """The test of `attnpolicy compare`, over all games together, on the runs' scores."""
    if not all(game in agent.games and agent.games[game].runs[1:] for agent in (first, other) for game in games):
        return None
    columns = (
        [np.array([[run.score] for run in agent.games[game].runs]) for agent in (first, other)] for game in games
    )
    each, overall = p_values([([""], Samples(before, after, paired=False)) for before, after in columns])
    return min(1.0, others * (overall or each[0])[""])


def _notes(games: Sequence[str], pooled: Sequence[str], agents: Sequence[AgentScore], sweep: Sweep) -> Iterable[str]:
    cells = [cell for agent in agents for cell in agent.games.values()]
    if not pooled:
        yield "These games have no human scores to put them on one scale, so there is no IQM over them."
    elif others := [game for game in games if game not in pooled]:
        yield f"The IQM leaves out {', '.join(others)}, for want of a human score."
    yield from caveats((len(cell.runs) for cell in cells), (run.plan.env for run in sweep.runs if run.game in pooled))
    if any(1 < len(cell.runs) < FEW_SEEDS for cell in cells):
        yield f"With fewer than {FEW_SEEDS} seeds, the intervals are narrower than they should be."
    if resumed := sum(bool(run.resumed) for cell in cells for run in cell.runs):
        yield f"{resumed} of the runs went on from a checkpoint, with an empty replay."


def summarise(sweep: Sweep, outcomes: Iterable[tuple[Run, Result, str | None]]) -> Summary:
    """Each outcome is a run, what there is of it, and its error."""
    finished: dict[str, dict[str, list[tuple[Run, Result]]]] = {run.agent: {} for run in sweep.runs}
    missing = []
    for run, result, error in outcomes:
        if result.finished:
            finished[run.agent].setdefault(run.game, []).append((run, result))
        else:
            missing.append(Missing(agent=run.agent, game=run.game, seed=run.plan.seed, error=error))
    games = tuple(dict.fromkeys(run.game for run in sweep.runs))
    atari = tuple(dict.fromkeys(run.game for run in sweep.runs if run.plan.env.atari and rom_id(run.game)))
    pooled = atari or (() if games[1:] else games)
    first, *others = (
        _agent(run, finished[name], pooled, human_iqm if atari else _plain_iqm)
        for name, run in {run.agent: run for run in sweep.runs}.items()
    )
    agents = first, *(other.changed(p_value=_p_value(first, other, games, len(others))) for other in others)
    return Summary(
        name=sweep.name,
        description=sweep.description,
        attnpolicy=version("attnpolicy"),
        games=games,
        pooled=pooled,
        human_normalised=bool(atari),
        agents=agents,
        missing=tuple(missing),
        notes=tuple(_notes(games, pooled, agents, sweep)),
    )
