"""A user's plain function as a perturbation."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from attnpolicy.errors import InputError
from attnpolicy.frames import Pixels
from attnpolicy.modules import blame

from .core import Perturbation
from .kinds import Kind, Moment


@dataclass(frozen=True)
class _Checked:
    function: Callable[..., object] = field(hash=False)  # a callable object may have no hash
    name: str
    takes_strength: bool

    def __call__(self, frame: Pixels, strength: float, moment: Moment) -> Pixels:
        rng = moment.rng()
        if not self.takes_strength and rng.random() >= strength:
            return frame
        try:
            result = self.function(frame.copy(), rng, *([strength] if self.takes_strength else []))
        except Exception as error:
            raise blame(f"The perturbation {self.name}", error) from error
        if not isinstance(result, np.ndarray):
            raise InputError(
                f"The perturbation {self.name} returned {type(result).__name__}. Return the frame's array."
            )
        if result.dtype != np.uint8:
            raise InputError(
                f"The perturbation {self.name} returned {result.dtype} pixels, not uint8. "
                "For values from 0 to 255, return result.round().clip(0, 255).astype(numpy.uint8)."
            )
        if result.shape != frame.shape:
            raise InputError(
                f"The perturbation {self.name} turned the shape {frame.shape} into {result.shape}. Keep it."
            )
        return result.copy()  # the function may draw its next frame into the same array


def from_function(
    function: Callable[..., object],
    strength: float | None = None,
    *,
    name: str | None = None,
    neutral: float = 0.0,
    limit: float | None = None,
) -> Perturbation:
    """Make a perturbation of `function(frame, rng)` or `function(frame, rng, strength)`. It may alter its frame.

    With three parameters, the strength defaults to the function's own default, or 1. It runs from `neutral`, where the
    function is not called, to `limit`, by default the larger of 1 and `strength`. With two, the strength is the share
    of frames that the function is given.
    """
    name = name or str(getattr(function, "__name__", "function"))
    try:
        signature = inspect.signature(function)
        takes_strength = len(positional := _positional(signature)) > 2
        signature.bind(*range(2 + takes_strength))
    except (TypeError, ValueError):
        raise InputError(
            f"The perturbation {name} must be a function of (frame, rng) or (frame, rng, strength)."
        ) from None
    if strength is None:
        strength = positional[2].default if takes_strength and isinstance(positional[2].default, int | float) else 1.0
    if not takes_strength:
        neutral, limit = 0.0, 1.0
    elif limit is None:
        limit = strength if strength < neutral else max(1.0, strength)
    if not math.isfinite(limit - neutral):
        raise InputError(f"The strengths of {name} must be finite numbers.")
    phrase, unit = ("strength {}", "its own unit") if takes_strength else ("on {} of the frames", "share of frames")
    severities = tuple(neutral + (limit - neutral) * step / 5 for step in range(1, 5))
    apply = _Checked(function, name, takes_strength)
    kind = Kind(name, "own", apply, f"{name}, {phrase}", unit, neutral, limit, (*severities, limit))
    return Perturbation(kind, kind.check_strength(strength))


def _positional(signature: inspect.Signature) -> list[inspect.Parameter]:
    return [p for p in signature.parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
