"""Every built-in perturbation, and making one from its name or its stored description."""

from collections.abc import Iterable
from dataclasses import replace

from pydantic import Field

from attnpolicy.errors import InputError, UnknownNameError
from attnpolicy.spec import Settings

from . import colour, noise, timing
from .core import MAX_PARTS, Perturbation, compose, during
from .kinds import Kind, Option

USUAL_SEVERITY = 3

_KINDS = (
    Kind(
        "gaussian_noise",
        "noise",
        noise.gaussian_noise,
        "Gaussian noise, sigma {}",
        "sigma",
        0,
        1,
        (0.08, 0.12, 0.18, 0.26, 0.38),
    ),
    Kind(
        "tint", "colour", colour.tint, "A tint on {} of the frames", "share of frames", 0, 1, (0.1, 0.25, 0.5, 0.75, 1)
    ),
    Kind(
        "dropped_frames",
        "timing",
        timing.dropped_frames,
        "{} of the frames dropped",
        "share of frames",
        0,
        1,
        (0.05, 0.1, 0.2, 0.35, 0.5),
        remembers=True,
    ),
    Kind(
        "frozen_frames",
        "timing",
        timing.frozen_frames,
        "Freezes of {} steps",
        "steps",
        0,
        60,
        (2, 4, 8, 15, 30),
        whole=True,
        remembers=True,
    ),
    Kind(
        "delayed_frames",
        "timing",
        timing.delayed_frames,
        "Frames {} steps late",
        "steps",
        0,
        60,
        (1, 2, 3, 5, 8),
        whole=True,
        remembers=True,
    ),
    Kind(
        "delayed_actions",
        "timing",
        timing.delayed_actions,
        "Actions {} steps late",
        "steps",
        0,
        60,
        (1, 2, 3, 5, 8),
        whole=True,
        remembers=True,
        alters="actions",
    ),
)

CATALOGUE = {kind.name: kind for kind in _KINDS}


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
    options: dict[str, Option] = {}
    window: tuple[int, int] | None = None
    parts: tuple["PerturbationSpec", ...] = Field(default=(), max_length=MAX_PARTS)

    def build(self, own: Iterable[Perturbation] = ()) -> Perturbation:
        """Return the perturbation. Data never names code to import, so a user's functions must be given in `own`."""
        own = tuple(own)
        functions = {layer.name: layer for given in own for layer in given.layers() if layer.kind.family == "own"}
        if self.parts:
            built = compose(*(part.build(own) for part in self.parts)).with_strength(self.strength)
        elif self.name in functions:
            built = replace(functions[self.name], window=None).with_strength(self.strength)
        else:
            built = make(self.name, self.strength)
            built = replace(built, options=built.kind.check_options(self.options))
        return built if self.window is None else during(built, *self.window)
