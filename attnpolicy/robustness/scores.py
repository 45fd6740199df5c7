"""Scores across Atari games: human-normalised, as an interquartile mean with a stratified bootstrap."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnpolicy.errors import UnknownNameError
from attnpolicy.spec import EnvSpec

from .statistics import CONFIDENCE

Numbers = NDArray[np.float64]

HUMAN_FRAMES = 108_000
RESAMPLES = 2000
AT_ONCE = 50  # resamples of a run's episodes, of which there may be 100,000


class Reference(NamedTuple):
    random: float
    human: float


@cache
def references() -> dict[str, Reference]:
    """Random and human scores by ROM id. The file says where they come from."""
    lines = Path(__file__).with_name("atari_random_human.csv").read_text(encoding="utf-8").splitlines()
    rows = csv.DictReader(line for line in lines if not line.startswith("#"))
    return {row["game"]: Reference(float(row["random"]), float(row["human"])) for row in rows}


def rom_id(name: str) -> str | None:
    """`ms_pacman` for that, `Ms. Pac-Man`, `ALE/MsPacman-v5` or `MsPacmanNoFrameskip-v4`, if the table has the game."""
    letters = re.sub(r"^ale/|(noframeskip|deterministic)?-v\d+$|[\W_]", "", name.strip().lower())
    return next((game for game in references() if game.replace("_", "") == letters), None)


def human_normalised(game: str, scores: Sequence[float] | Numbers) -> Numbers:
    """0 is random play and 1 is a human's."""
    if (rom := rom_id(game)) is None:
        raise UnknownNameError("human score for the game", game, references())
    random, human = references()[rom]
    return (np.asarray(scores, np.float64) - random) / (human - random)


def iqm(values: Numbers) -> Numbers:
    """The mean of the middle half, along the last axis."""
    cut = values.shape[-1] // 4
    return np.asarray(np.sort(values)[..., cut : values.shape[-1] - cut].mean(axis=-1))


def human_iqm(games: Mapping[str, Sequence[Sequence[float]]]) -> tuple[float, tuple[float, float] | None]:
    """`pooled_iqm` of the human-normalised returns."""
    return pooled_iqm([human_normalised(game, run) for run in games[game]] for game in sorted(games))


def pooled_iqm(games: Iterable[Sequence[Sequence[float] | Numbers]]) -> tuple[float, tuple[float, float] | None]:
    """Pool every game's runs, each given as its episodes' returns, and return their IQM with its 95% interval.

    The bootstrap resamples runs within each game, or episodes where a game has one run. There is no interval if a
    game has a single score.
    """
    rng = np.random.default_rng(0)
    pooled, resampled = [], []
    for runs in games:
        pooled.append(np.array([np.mean(run) for run in runs]))
        if len(runs) > 1:
            resampled.append(rng.choice(pooled[-1], (RESAMPLES, len(runs))))
        elif len(episodes := np.asarray(runs[0])) > 1:
            means = [rng.choice(episodes, (AT_ONCE, len(episodes))).mean(axis=1) for _ in range(RESAMPLES // AT_ONCE)]
            resampled.append(np.concatenate(means)[:, None])
    figure = float(iqm(np.concatenate(pooled)))
    if len(resampled) < len(pooled):
        return figure, None
    low, high = np.quantile(iqm(np.hstack(resampled)), [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return figure, (float(low), float(high))


def caveats(runs: Iterable[int], envs: Iterable[EnvSpec | None]) -> Iterator[str]:
    """What to know about an IQM over games that have so many runs each."""
    if 1 in runs:
        yield "Where a game has one run, the IQM's interval covers its episodes, and not the luck of training."
    if any(env and env.atari and env.max_steps * env.atari.frame_skip < HUMAN_FRAMES for env in envs):
        yield f"Games were capped sooner than the humans' {HUMAN_FRAMES:,} frames, so the IQM may read low."
