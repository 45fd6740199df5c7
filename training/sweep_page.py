"""A sweep's summary, as one offline page and as lines for a terminal."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from attnpolicy import pages

if TYPE_CHECKING:
    from .sweep_summary import Point, Summary

MAX_ERRORS = 20  # that the page spells out


class Axis(NamedTuple):
    """Round numbers that span some values, laid over a stretch of a drawing."""

    ticks: list[float]
    start: float
    end: float

    @classmethod
    def over(cls, values: Iterable[float], start: float, end: float) -> "Axis":
        values = list(values) or [0]
        low, high = min(values), max(values)
        if high - low <= 1e-9 * max(1, abs(high)):
            low, high = low - max(1, abs(low) / 10), high + max(1, abs(high) / 10)
        power = 10 ** math.floor(math.log10((high - low) / 5))
        step = next(power * size for size in (1, 2, 5, 10, 20) if (high - low) / (power * size) <= 5)
        return cls([step * at for at in range(math.floor(low / step), math.ceil(high / step) + 1)], start, end)

    def place(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)


def short(value: float) -> str:
    """A tick's label."""
    size, unit = next(((size, unit) for size, unit in ((1e6, "M"), (1e3, "k")) if abs(value) >= size), (1, ""))
    return f"{value / size:z.6g}{unit}"


def figure(value: float | None, interval: tuple[float, float] | None = None, normalised: bool = False) -> str:
    if value is None:
        return "-"
    style = "z.3f" if normalised else "z,.0f" if abs(value) >= 1000 else "z,.1f" if abs(value) >= 10 else "z.2f"
    return f"{value:{style}}" + (f" ({interval[0]:{style}} to {interval[1]:{style}})" if interval else "")


def chance(p_value: float | None) -> str:
    return "" if p_value is None else "under 0.001" if p_value < 0.001 else f"{p_value:.3f}"


def _axes(curves: Sequence[Sequence["Point"]]) -> tuple[Axis, Axis]:
    points = [point for curve in curves for point in curve]
    heights = (value for point in points for value in (point.figure, *(point.interval or ())))
    return Axis.over([0, *(point.step for point in points)], 44, 304), Axis.over(heights, 160, 10)


def render(summary: "Summary") -> str:
    ends = (end for agent in summary.agents if agent.iqm is not None for end in (agent.iqm, *(agent.interval or ())))
    return pages.render(
        "sweeps/sweep.html",
        {"short": short, "figure": figure, "chance": chance, "axes": _axes},
        summary=summary,
        scale=Axis.over(ends, 0, 100),
        errors=[run for run in summary.missing if run.error][:MAX_ERRORS],
    )


def table(summary: "Summary") -> list[str]:
    """The IQM of each agent, or of each agent in each game where the games have no common scale."""
    rows = [["Agent", f"{summary.measure} (95% interval)", f"p, below {summary.agents[0].name}"]]
    for agent in summary.agents:
        overall = figure(agent.iqm, agent.interval, summary.human_normalised) if summary.pooled else ""
        rows.append([agent.name, overall, chance(agent.p_value)])
        if not summary.pooled:
            rows += [[f"  {game}", figure(cell.iqm, cell.interval), ""] for game, cell in agent.games.items()]
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [[text.ljust(max(map(len, column))) for text in column] for column in columns]
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
