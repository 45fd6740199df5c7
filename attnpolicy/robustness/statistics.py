"""Retention and agreement, their intervals, and the verdicts that follow. Returns are paired by seed throughout."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

Verdict = Literal["pass", "fail", "inconclusive"]

WORST_FIRST: tuple[Verdict, ...] = ("fail", "inconclusive", "pass")
CONFIDENCE = 0.95
DIGITS = 6  # figures are rounded, so that an exact tie with the threshold is not decided by rounding errors
MAX_BLOCKS = 2048


class Judgement(NamedTuple):
    verdict: Verdict
    reason: str
    figure: float | None = None  # the retention or the agreement
    interval: tuple[float, float] | None = None


def percent(share: float) -> str:
    """Whole percents, but tenths near 100%, where they tell."""
    return f"{share:z.1%}" if 0.98 < round(share, 3) < 1 else f"{share:z.0%}"


def _t(count: float) -> float:
    return float(stdtrit(count - 1, (1 + CONFIDENCE) / 2))


def _by_interval(verb: str, figure: float, low: float, high: float, threshold: float, advice: str) -> Judgement:
    figure, low, high = (round(float(value), DIGITS) for value in (figure, low, high))
    said, wanted = f"It {verb} {percent(figure)} ({percent(low)} to {percent(high)})", f"{100 * threshold:g}%"
    if low >= threshold:
        return Judgement("pass", f"{said}, which meets {wanted}.", figure, (low, high))
    if high < threshold:
        return Judgement("fail", f"{said}, which is below {wanted}.", figure, (low, high))
    return Judgement("inconclusive", f"{said}, which may or may not meet {wanted}. {advice}", figure, (low, high))


def judge_clean(clean: Sequence[float], random: Sequence[float]) -> Judgement:
    """Clean play passes when it is shown to beat random play."""
    if len(clean) < 2:
        return Judgement("inconclusive", "One episode gives no interval. Play more episodes.")
    gain = np.subtract(clean, random)
    margin = _t(len(gain)) * gain.std(ddof=1) / len(gain) ** 0.5
    if gain.mean() - margin > 0:
        return Judgement("pass", "Clean play beats random play.", 1.0, (1.0, 1.0))
    if gain.mean() + margin <= 0:
        return Judgement("fail", "Clean play does not beat random play.")
    return Judgement("inconclusive", "Clean play is not shown to beat random play. More episodes may show it.")


def judge(
    perturbed: Sequence[float],
    clean: Sequence[float],
    random: Sequence[float],
    threshold: float,
    random_there: Sequence[float] | None = None,
) -> Judgement:
    """Judge (perturbed - random) / (clean - random). A changed environment has its own random play above the line."""
    if judge_clean(clean, random).verdict != "pass":
        return Judgement("inconclusive", "Retention has no meaning until clean play is shown to beat random play.")
    kept, gain = np.subtract(perturbed, random if random_there is None else random_there), np.subtract(clean, random)
    # Fieller's interval: the ratios r for which a t-test would accept that kept - r * gain has mean zero.
    count, t = len(gain), _t(len(gain))
    means = np.array([kept.mean(), gain.mean()])
    (c, b), (_, a) = np.outer(means, means) - t**2 * np.cov(kept, gain) / count
    spread = max(0.0, b * b - a * c) ** 0.5
    retention, low, high = means[0] / means[1], (b - spread) / a, (b + spread) / a
    # A sample with a few collapses probably has too few, so the side that they lie on is widened, by the first term
    # of the t statistic's Edgeworth expansion. The other side is never narrowed.
    stretch = _skewness(kept - retention * gain) * (2 * t**2 + 1) / (6 * t * count**0.5)
    low, high = low + min(0, stretch) * (retention - low), high + max(0, stretch) * (high - retention)
    return _by_interval("keeps", retention, low, high, threshold, "More episodes narrow the interval.")


def _skewness(values: NDArray[np.float64]) -> float:
    deviation = values.std()
    return float((((values - values.mean()) / deviation) ** 3).mean()) if deviation else 0.0


class Series:
    """A long run of yes and no, kept as the sums of a bounded number of equal blocks."""

    def __init__(self) -> None:
        self.count = self.total = 0
        self._blocks: list[int] = []
        self._size = 1

    def add(self, yes: bool) -> None:
        if self.count == MAX_BLOCKS * self._size:
            self._blocks = [a + b for a, b in zip(self._blocks[::2], self._blocks[1::2], strict=True)]
            self._size *= 2
        if self.count % self._size == 0:
            self._blocks.append(0)
        self._blocks[-1] += yes
        self.total += yes
        self.count += 1

    def worth(self) -> float:
        """How many independent answers would pin the mean down as well: Geyer's initial positive sequence."""
        means = np.array(self._blocks[: self.count // self._size]) / self._size
        means -= means.mean()
        covariances = np.correlate(means, means, "full")[len(means) - 1 :] / len(means)
        pairs = np.append(covariances[: len(means) // 2 * 2].reshape(-1, 2).sum(axis=1), 0)
        variance = (2 * pairs[: np.argmax(pairs <= 0)].sum() - covariances[0]) / len(means)
        share = self.total / self.count
        return float(min(self.count, share * (1 - share) / variance)) if variance > 0 else self.count


def judge_agreement(agreed: Series, moments: int, threshold: float) -> Judgement:
    """Wilson's interval, for as many frames as the series is worth, and at most the recording's distinct `moments`."""
    count, share = max(2, min(agreed.worth(), moments)), agreed.total / agreed.count
    weight = _t(count) ** 2 / count
    middle = (share + weight / 2) / (1 + weight)
    margin = (weight * share * (1 - share) + weight**2 / 4) ** 0.5 / (1 + weight)
    advice = "A longer or more varied recording narrows the interval."
    return _by_interval("agrees on", share, middle - margin, middle + margin, threshold, advice)


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=WORST_FIRST.index)
