"""Every built-in perturbation, and making one from its name or its stored description."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from pydantic import Field

from attnpolicy.errors import InputError, UnknownNameError
from attnpolicy.spec import Settings

from . import camera, colour, noise, optics, scene, timing
from .core import MAX_PARTS, Perturbation, compose, during
from .kinds import Kind, Option

USUAL_SEVERITY = 3

RANGE, SIDE, FRAMES = "share of the full range", "% of the shorter side", "share of frames"


def _family(family: str, *rows: tuple[Any, ...], **shared: Any) -> dict[str, Kind]:
    """A row is a function, then the fields of `Kind` that follow it, in order."""
    return {row[0].__name__: Kind(row[0].__name__, family, *row, **shared) for row in rows}


# Function, phrase, unit, neutral, limit, severities, and the opposite limit if any.
# `benchmarks/perturbations.py calibrate` derives the severities; docs/perturbations.md says how.
CATALOGUE = {
    **_family(
        "noise",
        (
            noise.gaussian_noise,
            "Gaussian noise, sigma {}",
            f"sigma, as a {RANGE}",
            0,
            1,
            (0.08, 0.12, 0.18, 0.26, 0.38),
        ),
        (
            noise.shot_noise,
            "Shot noise, sigma {} at white",
            "sigma of a white pixel",
            0,
            1,
            (0.13, 0.2, 0.29, 0.45, 0.58),
        ),
        (
            noise.impulse_noise,
            "{} of the values black or white",
            "share of values",
            0,
            1,
            (0.03, 0.06, 0.09, 0.17, 0.27),
        ),
        (
            noise.speckle_noise,
            "Speckle noise, sigma {}",
            "sigma of each value's gain",
            0,
            1.5,
            (0.15, 0.2, 0.35, 0.45, 0.6),
        ),
    ),
    **_family(
        "colour",
        (colour.tint, "A tint on {} of the frames", FRAMES, 0, 1, (0.1, 0.25, 0.5, 0.75, 1)),
        (colour.hue_rotation, "Hues turned by {} degrees", "degrees", 0, 180, (24, 32, 56, 71, 90), -180),
        (colour.saturation, "Saturation times {}", "factor", 1, 0, (0.8, 0.6, 0.4, 0.2, 0), 5),
        (colour.brightness, "Brightness changed by {}", RANGE, 0, 1, (0.1, 0.2, 0.3, 0.4, 0.5), -1),
        (colour.darkness, "Darker by {}", "share of each value lost", 0, 1, (0.14, 0.19, 0.32, 0.4, 0.49)),
        (colour.contrast, "Contrast times {}", "factor", 1, 0, (0.4, 0.3, 0.2, 0.1, 0.05), 5),
        (colour.gamma, "Gamma {}", "exponent", 1, 8, (1.3, 1.4, 1.7, 1.9, 2.3), 0.125),
        (colour.flicker, "Flicker of up to {}", "largest change in gain", 0, 1, (0.3, 0.4, 0.7, 0.89, 1)),
        (colour.vignette, "Corners {} stops darker", "stops", 0, 10, (0.58, 0.8, 1.5, 2, 2.8)),
    ),
    **_family(
        "optics",
        (optics.gaussian_blur, "Gaussian blur, sigma {}%", f"sigma, in {SIDE}", 0, 15, (0.45, 0.89, 1.3, 1.8, 2.7)),
        (optics.defocus_blur, "Defocus, radius {}%", f"radius, in {SIDE}", 0, 25, (1.3, 1.8, 2.7, 3.6, 4.5)),
        (optics.motion_blur, "Motion blur, {}% long", f"length, in {SIDE}", 0, 50, (2.9, 4.8, 7.4, 10, 13)),
        (optics.pixelation, "Blocks of {}%", f"block, in {SIDE}", 0, 25, (0.74, 0.89, 1.1, 1.5, 1.8)),
    ),
    **_family("optics", (optics.jpeg, "JPEG at quality {}", "quality", 100, 1, (25, 18, 15, 10, 7)), whole=True),
    **_family(
        "scene",
        (scene.occlusion, "{} of the frame hidden", "share of the area", 0, 1, (0.025, 0.042, 0.12, 0.18, 0.26)),
        (scene.fog, "Fog of depth {}", "optical depth", 0, 5, (0.1, 0.14, 0.25, 0.32, 0.42)),
        (scene.snow, "Snow, {} of a blizzard", "share of a blizzard", 0, 1, (0.065, 0.1, 0.22, 0.3, 0.4)),
        (scene.background, "Another background, opacity {}", "opacity", 0, 1, (0.2, 0.4, 0.6, 0.8, 1)),
    ),
    **_family("scene", (scene.distractors, "Moving shapes: {}", "shapes", 0, 200, (4, 8, 20, 33, 53)), whole=True),
    **_family(
        "camera",
        (camera.shift, "Shifted by {}%", SIDE, 0, 50, (1, 2, 4, 8, 16)),
        (camera.zoom, "Zoomed {} times", "factor", 1, 3, (1.025, 1.05, 1.1, 1.2, 1.4), 0.25),
        (camera.rotation, "Rotated by {} degrees", "degrees anticlockwise", 0, 180, (1.4, 2.8, 5.6, 11, 23), -180),
        (camera.shake, "Shaken by {}%", SIDE, 0, 50, (1, 2, 4, 8, 16)),
    ),
    **_family(
        "timing",
        (timing.dropped_frames, "{} of the frames dropped", FRAMES, 0, 1, (0.05, 0.1, 0.2, 0.35, 0.5)),
        remembers=True,
    ),
    **_family(
        "timing",
        (timing.frozen_frames, "Freezes of {} steps", "steps", 0, 60, (3, 6, 12, 21, 30)),
        (timing.delayed_frames, "Frames late by {} steps", "steps", 0, 60, (1, 2, 3, 5, 8)),
        whole=True,
        remembers=True,
    ),
    **_family(
        "timing",
        (timing.delayed_actions, "Actions late by {} steps", "steps", 0, 60, (1, 2, 3, 5, 8)),
        whole=True,
        remembers=True,
        alters="actions",
    ),
}


def select(names: Iterable[str]) -> list[Kind]:
    """The kinds that are named, themselves or by their family."""
    names, known = set(names), {*CATALOGUE, *(kind.family for kind in CATALOGUE.values())}
    if unknown := names - known:
        raise UnknownNameError("perturbation or family", min(map(str, unknown)), known)
    return [kind for kind in CATALOGUE.values() if {kind.name, kind.family} & names]


def make(name: str, strength: float | None = None, *, severity: int | None = None, **options: object) -> Perturbation:
    """Return a built-in perturbation at a strength in its own unit, or at a severity from 1 to 5 (by default 3)."""
    if name not in CATALOGUE:
        raise UnknownNameError("perturbation", str(name), CATALOGUE)
    kind = CATALOGUE[name]
    if strength is not None and severity is not None:
        raise InputError(f"Give {name} a strength or a severity, not both.")
    if strength is None:
        severity = USUAL_SEVERITY if severity is None else severity
        if isinstance(severity, bool) or severity not in range(1, 6):
            raise InputError(
                f"A severity is 1, 2, 3, 4 or 5, not {severity!r:.50}. For values between, give a strength."
            )
        strength = kind.severities[int(severity) - 1]
    return Perturbation(kind, kind.check_strength(strength), kind.check_options(options))


class PerturbationSpec(Settings):
    """A perturbation as plain data, for reports and failure cases. `Perturbation.spec` makes one."""

    name: str
    strength: float
    options: dict[str, Option] = Field(default_factory=dict)
    window: tuple[int, int] | None = None
    parts: tuple["PerturbationSpec", ...] = Field(default=(), max_length=MAX_PARTS)

    def build(self, own: Iterable[Perturbation] = ()) -> Perturbation:
        """Return the perturbation. Data never names code to import, so a user's functions must be given in `own`."""
        own = tuple(own)
        layers = (layer for given in own for layer in given.layers())
        functions = [layer for layer in layers if layer.kind.family == "own" and layer.name == self.name]
        if len({layer.kind.apply for layer in functions}) > 1:
            raise InputError(f"Several functions are called {self.name}. Tell them apart with from_function(name=).")
        if self.parts:
            built = compose(*(part.build(own) for part in self.parts)).with_strength(self.strength)
        elif functions:
            widest = max((layer.kind for layer in functions), key=lambda kind: kind.bounds[1] - kind.bounds[0])
            built = Perturbation(widest, widest.check_strength(self.strength))
        else:
            built = make(self.name, self.strength)
            built = replace(built, options=built.kind.check_options(self.options))
        return built if self.window is None else during(built, *self.window)
