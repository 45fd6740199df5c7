"""`Kind`: one way to perturb, with its unit, range and options. `Moment`: what its function may depend on."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cache
from hashlib import blake2b
from numbers import Real
from typing import Annotated, Any, Literal, TypeVar, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, ValidationError, create_model

from attnpolicy.errors import InputError, UnknownNameError
from attnpolicy.frames import Pixels
from attnpolicy.spec import Settings, problems

Kept = TypeVar("Kept")
Share = Annotated[float, Field(ge=0, le=1)]
Option = float | int | str | None


class Moment:
    """A perturbation's place in one episode. Its draws depend on the seed and the step, and on nothing before."""

    def __init__(self, stream: str) -> None:
        self.index = 0
        self.movement: NDArray[np.float64] | None = None  # 3 by 3, if this step's pixels were moved
        self._stream = stream
        self._rng = np.random.Generator(np.random.SFC64(0))
        self._kept: dict[Hashable, Any] = {}

    def rng(self) -> np.random.Generator:
        """This step's generator, good until the next is asked for."""
        return self.rng_for(self.index)

    def rng_for(self, label: int | str) -> np.random.Generator:
        """The generator of another step, or, for a word, one that is the same all through the episode."""
        # Setting a hashed state takes a tenth of the time that seeding a new generator does.
        state = np.frombuffer(blake2b(f"{self._stream}/{label}".encode(), digest_size=32).digest(), "<u8")
        bits: Any = self._rng.bit_generator
        bits.state = {"bit_generator": "SFC64", "state": {"state": state}, "has_uint32": 0, "uinteger": 0}
        return self._rng

    def keep(self, key: Hashable, build: Callable[[], Kept]) -> Kept:
        """Build something once in the episode."""
        if key not in self._kept:
            self._kept[key] = build()
        return cast(Kept, self._kept[key])


@dataclass(frozen=True)
class Kind:
    """`apply(frame or action, strength, moment, *, options)` does the work, and its signature declares the options."""

    name: str
    family: str
    apply: Callable[..., Any]
    phrase: str  # a description, with {} for the strength
    unit: str
    neutral: float  # the strength that changes nothing
    limit: float  # the strongest allowed, which may be below `neutral`
    severities: tuple[float, ...]
    opposite: float | None = None  # the limit on the other side of `neutral`, where there is one
    whole: bool = False
    alters: Literal["frames", "actions"] = "frames"
    remembers: bool = False  # whether it must be shown every step, in order

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and highest strength."""
        other = self.neutral if self.opposite is None else self.opposite
        return min(self.limit, other), max(self.limit, other)

    @property
    def defaults(self) -> dict[str, Option]:
        """Each option's name and default."""
        return {name: field.default for name, field in _options_model(self.apply).model_fields.items()}

    def check_strength(self, strength: object) -> float:
        low, high = self.bounds
        if isinstance(strength, Real) and not isinstance(strength, bool) and low <= cast(float, strength) <= high:
            if not self.whole:
                return float(strength)
            if strength == round(strength):
                return round(float(strength))
        number = "a whole number" if self.whole else "a number"
        raise InputError(
            f"The strength of {self.name} ({self.unit}) is {number} from {low:g} to {high:g}, not {strength!r:.50}."
        )

    def check_options(self, options: Mapping[str, object]) -> tuple[tuple[str, Option], ...]:
        """Return the options that differ from their defaults, checked and in a fixed order."""
        known = self.defaults
        for name in options:
            if not known:
                raise InputError(f"{self.name} has a strength and no options, so it cannot take {name[:100]!r}.")
            if name not in known:
                raise UnknownNameError(f"{self.name} option", name, known)
        try:
            checked = _options_model(self.apply).model_validate(options)
        except ValidationError as error:
            raise InputError(f"Invalid option for {self.name}. {problems(error)}.") from None
        return tuple((name, value) for name, value in checked if value != known[name])


@cache
def _options_model(apply: Callable[..., Any]) -> type[Settings]:
    parameters = inspect.signature(apply).parameters.values()
    fields: dict[str, Any] = {p.name: (p.annotation, p.default) for p in parameters if p.kind is p.KEYWORD_ONLY}
    return create_model("Options", __base__=Settings, **fields)


def in_pixels(percent: float, frame: Pixels) -> float:
    """Lengths are given in per cent of the frame's shorter side, so that they mean the same at any resolution."""
    return percent * int(min(frame.shape[:2])) / 100
