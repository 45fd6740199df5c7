"""The command `compare`. Slow imports wait until it runs."""

from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from attnpolicy.cli import STATUS
from attnpolicy.errors import InputError

if TYPE_CHECKING:
    from .compare import Cell, Comparison, Row


def compare(
    sides: Annotated[
        list[Path],
        typer.Argument(
            metavar="SIDE", help="The baseline, then any candidates: a report, a folder of them, or a CSV of scores."
        ),
    ],
    alpha: Annotated[float, typer.Option(help="The greatest chance of a false alarm, over everything tested.")] = 0.05,
    margin: Annotated[float, typer.Option(help="The drop to tolerate, as a share of the lead over random play.")] = 0.0,
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the comparison as JSON.")] = None,
) -> None:
    """Set reports side by side. Exits 1 on a significant regression, 3 if something could not be tested, or 0."""
    from attnpolicy.files import write_text

    from . import compare as work

    if json and (json.name == "report.json" or (json.exists() and any(s.exists() and json.samefile(s) for s in sides))):
        raise InputError(f"Writing {json} could replace a report or a table. Choose another name.")
    comparison = work.compare(*sides, alpha=alpha, margin=margin)
    _show(comparison)
    if json:
        write_text(json, comparison.model_dump_json(indent=2) + "\n")
    raise typer.Exit(STATUS[comparison.verdict])


def _texts(row: "Row", cell: "Cell", candidate: bool) -> list[str]:
    from .compare import ALL_GAMES
    from .statistics import percent

    style = "z.1%" if row.recorded else "z.3f" if row.game == ALL_GAMES else "z,.2f"
    figure = "-" if cell.figure is None else f"{cell.figure:{style}}"
    if cell.interval:
        figure += " ({:.2f} to {:.2f})".format(*cell.interval)
    if cell.retention is not None:
        figure += f" ({percent(cell.retention)})"
    change = "" if cell.change is None else f"{cell.change:+{style}}"
    p_value = "" if cell.p_value is None else f"{cell.p_value:.4f}"
    return [figure, change, p_value, "WORSE" * cell.regression] if candidate else [figure]


def _show(comparison: "Comparison") -> None:
    from attnpolicy.terminal import say

    from .compare import ALL_GAMES

    header = ["", comparison.sides[0], *(text for side in comparison.sides[1:] for text in (side, "change", "p", ""))]
    lines = [(header, "bold")]
    brief = len({row.condition for row in comparison.rows}) == 1  # a line for each game is enough
    for game, group in groupby(comparison.rows, lambda row: row.game):
        rows = list(group)
        measure = "agreement" if rows[0].recorded else "human-normalised IQM" if game == ALL_GAMES else "mean return"
        if not brief:
            lines.append(([f"{game}: {measure}{' (retention)' * (measure == 'mean return')}"], "bold"))
        for row in rows:
            texts = [text for at, cell in enumerate(row.cells) for text in _texts(row, cell, at > 0)]
            label = f"  {row.condition}" if not brief else f"{game}: {measure}" if game == ALL_GAMES else game
            lines.append(([label, *texts], "red" if "WORSE" in texts else "none"))
    widths = [max(len(texts[at]) for texts, _ in lines if texts[1:]) for at in range(len(header))]
    for texts, style in lines:
        say("  ".join(text.ljust(width) for text, width in zip(texts, widths, strict=False)).rstrip(), style)
    for remark in (*comparison.notes, *comparison.gaps, *comparison.regressions):
        say(remark)
    if comparison.sides[1:]:
        summary = {
            "pass": "PASS: no significant regression.",
            "fail": "FAIL: a significant regression.",
            "inconclusive": "INCONCLUSIVE: no regression is shown, but not everything could be tested.",
        }
        say(summary[comparison.verdict], "bold")
