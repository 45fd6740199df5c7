"""Retention, its interval, and the verdicts that follow. Returns are paired by seed throughout."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import stdtrit

Verdict = Literal["pass", "fail", "inconclusive"]

CONFIDENCE = 0.95


class Judgement(NamedTuple):
    verdict: Verdict
    reason: str
    retention: float | None = None
    interval: tuple[float, float] | None = None


def _t(count: int) -> float:
    return float(stdtrit(count - 1, (1 + CONFIDENCE) / 2))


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


def judge(perturbed: Sequence[float], clean: Sequence[float], random: Sequence[float], threshold: float) -> Judgement:
    """Judge (perturbed - random) / (clean - random) against the threshold, by its interval."""
    if judge_clean(clean, random).verdict != "pass":
        return Judgement("inconclusive", "Retention has no meaning until clean play is shown to beat random play.")
    kept, gain = np.subtract(perturbed, random), np.subtract(clean, random)
    # Fieller's interval: the ratios r for which a t-test would accept that kept - r * gain has mean zero.
    means = np.array([kept.mean(), gain.mean()])
    (c, b), (_, a) = np.outer(means, means) - _t(len(gain)) ** 2 * np.cov(kept, gain) / len(gain)
    spread = max(0.0, b * b - a * c) ** 0.5
    low, high = float((b - spread) / a), float((b + spread) / a)
    retention = float(means[0] / means[1])
    figures = f"It keeps {retention:.0%} ({low:.0%} to {high:.0%})"
    if low >= threshold:
        return Judgement("pass", f"{figures}, which meets {threshold:.0%}.", retention, (low, high))
    if high < threshold:
        return Judgement("fail", f"{figures}, which is below {threshold:.0%}.", retention, (low, high))
    reason = f"{figures}, which may or may not meet {threshold:.0%}. More episodes narrow the interval."
    return Judgement("inconclusive", reason, retention, (low, high))


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=("fail", "inconclusive", "pass").index)
