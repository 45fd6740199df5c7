"""Permutation tests of a change, with one false-alarm rate for all games and conditions together."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from .scores import Numbers
from .statistics import CONFIDENCE

SHUFFLES = 10_000  # the first is the data as they are
TIE = 1e-9
LEAST_VARIANCE = 1e-4  # of a mean, as a share of the scores' own, for a side whose scores are all alike


def _batches(count: int) -> Iterator[range]:
    size = max(1, 2**22 // count)
    return (range(first, min(first + size, SHUFFLES)) for first in range(0, SHUFFLES, size))


def _paired(signs: Numbers, changes: Numbers) -> Numbers:
    """Ordered as the t statistic is, but finite when every episode changes alike."""
    return np.asarray(signs @ changes / np.maximum(np.linalg.norm(changes, axis=0), TIE))


def _unpaired(after: NDArray[np.bool_], both: Numbers) -> Numbers:
    """Welch's t, turned into a normal deviate by Wallace's formula."""
    means, variances, doubts = [], [], []
    for side in (~after, after):
        count = int(side[0].sum())
        freedom = max(1, count - 1)
        means.append(side @ both / count)
        variances.append(np.maximum(side @ both**2 / count - means[-1] ** 2, 0) / freedom + LEAST_VARIANCE)
        doubts.append(variances[-1] ** 2 / freedom)
    change, variance = means[1] - means[0], variances[0] + variances[1]
    degrees = variance**2 / (doubts[0] + doubts[1])
    return np.asarray(np.sign(change) * np.sqrt((degrees - 0.5) * np.log1p(change**2 / variance / degrees)))


@dataclass(frozen=True)
class Samples:
    """Returns before and after, as [episodes or runs, conditions]. Paired ones have the same seeds in their rows."""

    before: Numbers
    after: Numbers
    paired: bool

    @property
    def arrangements(self) -> float:
        """How many ways there are to shuffle, up to plenty. No p-value can be below one in that many."""
        before, after = min(len(self.before), SHUFFLES), min(len(self.after), SHUFFLES)
        return min(2**before if self.paired else math.comb(before + after, after), 10**9)

    def shuffled(self, rng: np.random.Generator) -> Numbers:  # [SHUFFLES, conditions]
        """Swap `before` and `after` at random. A row moves whole, which keeps how the conditions go together."""
        both = np.vstack([self.before, self.after])
        both = (both - both.mean(axis=0)) / np.maximum(both.std(axis=0), TIE)
        count, found = len(self.before), []
        labels = np.arange(len(both)) >= count
        for batch in _batches(len(both)):
            if self.paired:
                signs = rng.choice([-1.0, 1.0], (len(batch), count))
                signs[: 0 in batch] = 1
                found.append(_paired(signs, both[count:] - both[:count]))
            else:
                after = rng.permuted(np.tile(labels, (len(batch), 1)), axis=1)
                after[: 0 in batch] = labels
                found.append(_unpaired(after, both))
        statistics = np.vstack(found)
        if len(self.before) != len(self.after):
            # Shuffling evens out the sides' spreads, which then understates chance: keep at least a normal tail.
            normal = ndtri((statistics[1:].argsort(axis=0).argsort(axis=0) + 1) / SHUFFLES)
            np.minimum(statistics[1:], normal, out=statistics[1:], where=normal < -1)
        return statistics


@dataclass(frozen=True)
class Estimates:
    """Agreements before and after, as [conditions, (figure, low, high)]: a recording has no episodes to shuffle."""

    before: Numbers
    after: Numbers
    arrangements = math.inf

    def shuffled(self, rng: np.random.Generator) -> Numbers:
        """The change over the margins that face each other, which is Newcombe's method, and then normal draws."""
        (old, old_low, old_high), (new, new_low, new_high) = self.before.T, self.after.T
        margin = np.where(new < old, np.hypot(old - old_low, new_high - new), np.hypot(old_high - old, new - new_low))
        drawn = rng.standard_normal((SHUFFLES, len(old)))
        drawn[0] = ndtri((1 + CONFIDENCE) / 2) * (new - old) / np.maximum(margin, TIE)
        return drawn


def p_values(
    games: Sequence[tuple[Sequence[str], Samples | Estimates]],
) -> tuple[list[dict[str, float]], dict[str, float]]:
    """Return the p-value of a drop in each game's conditions, and in each condition over the games that share it.

    Each is how often shuffled data show as large a drop anywhere (Westfall and Young), so none needs correcting.
    """
    rng, lowest = np.random.default_rng(0), np.full(SHUFFLES, np.inf)
    seen: list[dict[str, float]] = []
    sums: dict[str, tuple[Numbers | float, int]] = {}
    for names, data in games:
        statistics = data.shuffled(rng)
        lowest = np.minimum(lowest, statistics.min(axis=1))
        seen.append(dict(zip(names, statistics[0].tolist(), strict=True)))
        for name, column in zip(names, statistics.T, strict=True):
            total, count = sums.get(name, (0.0, 0))
            sums[name] = total + column, count + 1
    overall = {name: np.asarray(total) / count**0.5 for name, (total, count) in sums.items() if count > 1}
    lowest = np.min([lowest, *overall.values()], axis=0)

    def p_value(statistic: float) -> float:
        return float(np.mean(lowest <= statistic + TIE))

    each = [{name: p_value(statistic) for name, statistic in game.items()} for game in seen]
    return each, {name: p_value(column[0]) for name, column in overall.items()}
