"""`Perturbation`, the value, and `Effect`, which is one at work in an episode."""

import sys
from collections import Counter
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import index as integer
from typing import TYPE_CHECKING, Self, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from attnpolicy.errors import InputError
from attnpolicy.frames import Pixels, require_frame

from .kinds import Kind, Moment, Option

if TYPE_CHECKING:
    from .catalogue import PerturbationSpec

Passing = TypeVar("Passing")

ALWAYS = (0, sys.maxsize)
MAX_PARTS = 100

COMPOSITION = Kind(
    "composition",
    "composition",
    copy,  # never called: the parts do the work
    "",
    "share of each part's strength",
    0,
    1,
    (0.2, 0.4, 0.6, 0.8, 1),
)


@dataclass(frozen=True, repr=False)
class Perturbation:
    """A kind at one strength. Get one from `make`, `from_function`, `compose` or `during`."""

    kind: Kind
    strength: float
    options: tuple[tuple[str, Option], ...] = ()  # those that are not at their defaults
    window: tuple[int, int] | None = None  # the first and last step that it acts on
    parts: tuple["Perturbation", ...] = ()  # a composition's, which have no parts themselves

    @property
    def name(self) -> str:
        return "+".join(part.name for part in self.parts) or self.kind.name

    @property
    def description(self) -> str:
        if self.parts:
            return "; ".join(part.description for part in self.layers())
        text = self.kind.phrase.replace("{}", f"{self.strength:.4g}").replace(" 1 steps", " 1 step")
        if self.options:
            text += f" ({', '.join(f'{name} {value}' for name, value in self.options)})"
        return text if self.window is None else f"{text}, in steps {self.window[0]} to {self.window[1]}"

    @property
    def spec(self) -> "PerturbationSpec":
        """Plain data, for files. Its `build()` gives this value back."""
        from .catalogue import PerturbationSpec

        parts = tuple(part.spec for part in self.parts)
        return PerturbationSpec(
            name=self.name, strength=self.strength, options=dict(self.options), window=self.window, parts=parts
        )

    def with_strength(self, strength: float) -> Self:
        """The same draws at another strength. A composition's strength is the share that its parts keep."""
        return replace(self, strength=self.kind.check_strength(strength))

    def weakened(self, share: float) -> Self:
        """Keep `share` of the way from no change to this strength."""
        if share == 1:
            return self
        strength = self.kind.neutral + share * (self.strength - self.kind.neutral)
        return self.with_strength(round(strength) if self.kind.whole else float(f"{strength:.12g}"))

    def layers(self) -> Iterator["Perturbation"]:
        """The single perturbations that this one amounts to, in order."""
        if not self.parts:
            yield self
        for part in self.parts:
            layer = part.weakened(self.strength)
            yield layer if self.window is None else during(layer, *self.window)

    def start(self, seed: int) -> "Effect":
        """Begin an episode."""
        return Effect(self, seed)

    def __call__(self, frame: Pixels, seed: int = 0, index: int = 0) -> Pixels:
        """Perturb one frame on its own."""
        return self.start(seed).frame(frame, index)

    def __repr__(self) -> str:
        """The code that makes it, which is what Hypothesis prints."""
        if self.parts:
            return f"compose({', '.join(map(repr, self.layers()))})"
        options = "".join(f", {name}={value!r}" for name, value in self.options)
        maker = f"from_function({self.name}" if self.kind.family == "own" else f"make({self.name!r}"
        text = f"{maker}, {self.strength!r}{options})"
        return text if self.window is None else f"during({text}, {self.window[0]}, {self.window[1]})"


def during(perturbation: Perturbation, first: int, last: int) -> Perturbation:
    """Act only on steps `first` to `last`, both included, with the draws that those steps had anyway."""
    if not 0 <= first <= last:
        raise InputError(
            f"A window runs from one step to the same or a later one, counted from 0, not {first} to {last}."
        )
    before = perturbation.window or ALWAYS
    window = max(integer(first), before[0]), min(integer(last), before[1])
    if window[0] > window[1]:
        return replace(perturbation, strength=perturbation.kind.neutral, window=(first, last))
    return replace(perturbation, window=window)


def compose(*perturbations: Perturbation) -> Perturbation:
    """Apply several, first to last. Each keeps the draws that it has alone."""
    if not all(isinstance(given, Perturbation) for given in perturbations):
        raise InputError("Compose takes perturbations. Use make(name) for a name, and from_function(f) for a function.")
    parts = tuple(layer for perturbation in perturbations for layer in perturbation.layers())
    if not 1 <= len(parts) <= MAX_PARTS:
        raise InputError(f"Compose 1 to {MAX_PARTS} perturbations, not {len(parts)}.")
    return parts[0] if len(parts) == 1 else Perturbation(COMPOSITION, 1.0, parts=parts)


class _Stage:
    def __init__(self, layer: Perturbation, stream: str) -> None:
        self._apply = partial(layer.kind.apply, **dict(layer.options))
        self._strength, self._remembers = layer.strength, layer.kind.remembers
        self._first, self._last = layer.window or ALWAYS
        self.moment = Moment(stream)

    def __call__(self, value: Passing, index: int) -> Passing:
        self.moment.movement = None
        active = self._first <= index <= self._last
        if not (active or (self._remembers and index < self._first)):
            return value
        self.moment.index = index
        changed = cast(Passing, self._apply(value, self._strength, self.moment))
        return changed if active else value


class Effect:
    """A perturbation in one episode, for one thread. `index` is the step, from 0.

    Timing perturbations must be shown every step in order. The others can be asked for any step.
    """

    def __init__(self, perturbation: Perturbation, seed: int) -> None:
        self._stages: dict[str, list[_Stage]] = {"frames": [], "actions": []}
        repeats: Counter[str] = Counter()
        for layer in perturbation.layers():
            repeats[layer.name] += 1
            if layer.strength != layer.kind.neutral:
                stream = f"{integer(seed)}/{layer.name}/{repeats[layer.name]}"
                self._stages[layer.kind.alters].append(_Stage(layer, stream))

    def frame(self, frame: Pixels, index: int) -> Pixels:
        """Return what the policy sees: of the same shape, and to be read only, since it may be an earlier input."""
        require_frame(frame)
        for stage in self._stages["frames"]:
            frame = stage(frame, index)
        return frame

    @property
    def movement(self) -> NDArray[np.float64]:
        """Where the camera's perturbations took the latest frame's pixels, as a 3 by 3 matrix on (x, y, 1)."""
        moves = (stage.moment.movement for stage in self._stages["frames"])
        return reduce(lambda before, move: before if move is None else move @ before, moves, np.eye(3))

    def action(self, action: int, index: int) -> int:
        """Return what the world is sent when the policy chooses `action`."""
        for stage in self._stages["actions"]:
            action = stage(action, index)
        return action
