"""Scores across Atari games: human-normalised, as an interquartile mean with a stratified bootstrap."""

import csv
import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnpolicy.errors import UnknownNameError

from .statistics import CONFIDENCE

Numbers = NDArray[np.float64]

RESAMPLES = 2000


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
    """Pool every game's runs, each given as its episodes' returns, and return their IQM with its 95% interval.

    The bootstrap resamples runs within each game, or episodes where a game has one run. There is no interval if a
    game has a single score.
    """
    rng = np.random.default_rng(0)
    pooled, resampled = [], []
    for game in sorted(games):
        runs = games[game]
        pooled.append(human_normalised(game, [float(np.mean(run)) for run in runs]))
        if len(runs) > 1:
            resampled.append(rng.choice(pooled[-1], (RESAMPLES, len(runs))))
        elif len(episodes := human_normalised(game, runs[0])) > 1:
            resampled.append(np.array([[rng.choice(episodes, len(episodes)).mean()] for _ in range(RESAMPLES)]))
    figure = float(iqm(np.concatenate(pooled)))
    if len(resampled) < len(pooled):
        return figure, None
    low, high = np.quantile(iqm(np.hstack(resampled)), [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return figure, (float(low), float(high))
