"""The report as one offline page."""

from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from attnpolicy.terminal import printable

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
    import jinja2  # here, so that reading a report does not wait for it

    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    pages.filters.update(
        mean=fmean, percent=percent, score="{:+,.1f}".format, plain="{:g}".format, spread=_spread, place=_place
    )
    scores = [*report.random_returns, *(score for condition in report.conditions for score in condition.returns)]
    return pages.get_template("report.html").render(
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
