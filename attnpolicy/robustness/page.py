"""The report as one offline page."""

from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from attnpolicy import pages

from .statistics import CONFIDENCE, percent

if TYPE_CHECKING:
    from .report import Report

MAX_DOTS = 50  # episodes drawn for each condition, evenly spaced by rank
LEADING = 3  # conditions named under the headline
OPEN = 8  # conditions whose details are shown without a click


def _spread(returns: tuple[float, ...]) -> list[float]:
    ranked = sorted(returns)
    if len(ranked) <= MAX_DOTS:
        return ranked
    return [ranked[round(at * (len(ranked) - 1) / (MAX_DOTS - 1))] for at in range(MAX_DOTS)]


def _place(value: float, low: float, high: float) -> float:
    """Where a value lies between two others, from 0 to 100."""
    return round(100 * min(1, max(0, (value - low) / ((high - low) or 1))), 1)


def render(report: "Report", folder: Path) -> str:
    formats = {"percent": percent, "score": "{:+,.1f}".format, "plain": "{:g}".format}
    scores = [*report.random_returns, *(score for condition in report.conditions for score in condition.returns)]
    return pages.render(
        "robustness/report.html",
        {"mean": fmean, "spread": _spread, "place": _place, **formats},
        report=report,
        rows=report.worst_first,
        folder=folder,
        measure="agreement" if report.recording else "retention",
        lowest=min(scores, default=0),
        highest=max(scores, default=0),
        confidence=CONFIDENCE,
        leading=LEADING,
        opened=OPEN,
    )
