"""The command `perturbations`. Slow imports wait until it runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from attnpolicy.errors import InputError

if TYPE_CHECKING:
    from .kinds import Kind

SHEET_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")


def perturbations(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="NAME", help="Perturbations or families.", show_default="all")
    ] = None,
    sheet: Annotated[Path | None, typer.Option(help="Draw a contact sheet: .png, .jpg or .webp.")] = None,
    frames: Annotated[Path | None, typer.Option(help="Draw it from an image, a video, a folder or an .npz.")] = None,
    env: Annotated[
        str | None, typer.Option(help="Draw it from a Gymnasium id.", show_default="ALE/Frostbite-v5")
    ] = None,
    size: Annotated[int, typer.Option(min=48, max=640, help="The longer side of each picture in it.")] = 160,
) -> None:
    """List the perturbations with their units and severities, and draw a contact sheet of them."""
    from .catalogue import CATALOGUE, select

    kinds = select(names or CATALOGUE)
    if frames and env:
        raise InputError("Draw the sheet from --frames or from --env, not both.")
    if sheet is None and (frames or env):
        raise InputError("Name the picture to draw, with --sheet FILE.")
    if sheet is None:
        _list(kinds)
    else:
        _draw(kinds, sheet, frames, env or "ALE/Frostbite-v5", size)


def _list(kinds: list["Kind"]) -> None:
    from attnpolicy.terminal import say

    say(f"{'':18}{'Severities 1 to 5':29}{'Range':13}Unit", "bold")
    for family in dict.fromkeys(kind.family for kind in kinds):
        say(family, "bold")
        for kind in (kind for kind in kinds if kind.family == family):
            severities, (low, high) = " ".join(f"{s:g}" for s in kind.severities), kind.bounds
            say(f"  {kind.name:16}{severities:29}{f'{low:g} to {high:g}':13}{kind.unit}")
            if kind.defaults:
                say(f"{'':18}options: {', '.join(f'{name}={value!r}' for name, value in kind.defaults.items())}", "dim")
    say(
        "\nGame modes, sticky actions, frame skips and other keywords change the environment: see the suite `transfer`."
    )
    say("To see them: attnpolicy perturbations --sheet sheet.png")


def _draw(kinds: list["Kind"], path: Path, recording: Path | None, env_id: str, size: int) -> None:
    from attnpolicy.files import replacing
    from attnpolicy.terminal import say

    from .catalogue import make
    from .sheet import contact_sheet, sample_frame

    if path.suffix.lower() not in SHEET_SUFFIXES:
        raise InputError(f"{path} does not name a picture. End it in .png, .jpg or .webp.")
    if recording and recording.exists() and any(p.exists() and p.samefile(recording) for p in (path, path.parent)):
        raise InputError(f"The sheet {path} would change the recording that it is drawn from. Write it elsewhere.")
    rows = [[make(kind.name, strength) for strength in kind.severities] for kind in kinds if not kind.remembers]
    if not rows:
        raise InputError("Timing perturbations do not show in a still picture. Name others as well.")
    with replacing(path) as scratch:
        contact_sheet(rows, sample_frame(recording, env_id), size).save(scratch, quality=70)
    say(f"Sheet: {path.absolute()}")
