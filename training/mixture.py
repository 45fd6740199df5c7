"""What a student is shown: short spells of the harness's perturbations, drawn at random, a few at a time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import cv2
import numpy as np

from attnpolicy.frames import Floats, Pixels
from attnpolicy.pictures import fit
from attnpolicy.robustness.perturbations import CATALOGUE, Perturbation, compose, make
from attnpolicy.robustness.perturbations.camera import warp
from attnpolicy.robustness.perturbations.kinds import Kind, Moment

from .student import UNIT

FAMILIES = ("noise", "colour", "camera")  # the mixture leaves the others out, so that they can test a student
SPELL = (12, 48)  # steps
LARGEST = 320  # pixels: larger frames are shrunk first, since perturbing them is slow
SHARES = (0.25, 0.5, 0.75, 1.0)  # of the strongest. Few, because some perturbations build a table for each strength.


def curves(frame: Pixels, bend: float, moment: Moment) -> Pixels:
    """Give each channel a rising curve of its own, and shuffle the channels."""

    def draw() -> tuple[Pixels, Floats]:
        rng = moment.rng_for("curves")
        slopes = np.exp(bend * (rng.standard_normal(6) + rng.standard_normal((3, 6)) / 2))
        knots = np.pad(255 * slopes.cumsum(axis=1) / slopes.sum(axis=1, keepdims=True), ((0, 0), (1, 0)))
        table = np.dstack([np.interp(np.linspace(0, 6, 256), np.arange(7), row) for row in knots])
        return table.round().astype(np.uint8), np.eye(3, dtype=np.float32)[rng.permutation(3)]

    table, order = moment.keep("curves", draw)
    return cast(Pixels, cv2.transform(cv2.LUT(frame, table), order))


def lighting(frame: Pixels, depth: float, moment: Moment) -> Pixels:
    """Uneven light: a gain and a glow that vary smoothly over the frame."""

    def draw() -> list[Pixels]:
        rng = moment.rng_for("lighting")
        gain, glow = rng.random((2, *rng.integers(2, 7, size=2), 1)).repeat(3, axis=3)
        fields = 255 * (1 - depth * gain), 128 * depth * rng.random() * glow
        return [cast(Pixels, cv2.resize(field.astype(np.uint8), frame.shape[1::-1])) for field in fields]

    gain, glow = moment.keep("lighting", draw)
    return cast(Pixels, cv2.add(cv2.multiply(frame, gain, scale=1 / 255), glow))


def blotches(frame: Pixels, sigma: float, moment: Moment) -> Pixels:
    """Noise that is coarser than pixels: fixed or fresh in each frame, and even or in rare spots."""
    spell = moment.rng_for("blotches")
    cells, fixed, spotty = np.exp(spell.uniform(2, 4.4, size=2)).astype(int), *(spell.random(2) < (0.4, 0.5))

    def draw(rng: np.random.Generator) -> Floats:
        field = rng.standard_normal(cells, np.float32)
        field = 4 * field * (np.abs(field) > 2.4) / 2.4 if spotty else field
        return cast(Floats, cv2.merge([cv2.resize((255 * sigma * field).astype(np.int16), frame.shape[1::-1])] * 3))

    noise = moment.keep("blotches", lambda: draw(spell)) if fixed else draw(moment.rng())
    return cast(Pixels, cv2.add(frame, noise, dtype=cv2.CV_8U))


def stretch(frame: Pixels, share: float, moment: Moment) -> Pixels:
    """Stretch and shear about the centre."""
    change = moment.keep("stretch", lambda: moment.rng_for("stretch").uniform(-share, share, (2, 2)))
    return warp(frame, np.column_stack([np.eye(2) + change, -change @ frame.shape[1::-1] / 2]), moment)


def _own(apply: Callable[[Pixels, float, Moment], Pixels], strength: float) -> Perturbation:
    return Perturbation(Kind(apply.__name__, "mixture", apply, "", "", 0, strength, ()), strength)


def _both_ways(name: str, severity: int) -> list[Perturbation]:
    """A kind at a severity, and as far the other way if it has one."""
    kind, forth = CATALOGUE[name], make(name, severity=severity)
    back = 1 / forth.strength if kind.neutral else -forth.strength
    return [forth, make(name, back)] if kind.bounds[0] <= back <= kind.bounds[1] else [forth]


def _family(family: str, severity: int) -> list[Perturbation]:
    return [p for kind in CATALOGUE.values() if kind.family == family for p in _both_ways(kind.name, severity)]


# In the order in which they act: the chance that a group takes part, and its members at their strongest.
GROUPS = (
    (0.3, [make("shift", severity=4), make("shift", severity=4, fill="black")]),
    (0.25, _both_ways("zoom", 4)),
    (0.25, _both_ways("rotation", 4)),
    (0.1, [_own(stretch, 0.1)]),
    (0.3, [make("shake", 6)]),
    (0.3, [_own(lighting, 0.8)]),
    (0.25, [_own(curves, 1.0)]),
    (0.35, _family("colour", 4)),
    (0.2, [make("tint", 1)]),
    (0.25, [_own(blotches, 0.15)]),
    (0.35, _family("noise", 3)),
)
NEGATIVE = 0.08


class Shown(NamedTuple):
    frame: Pixels
    truth: Floats  # [7], what `Steadier` should guess for it; NaN if a user's function may have moved the frame


class Mixture:
    """One episode's spells. A share of them is of the user's own conditions."""

    def __init__(self, rng: np.random.Generator, own: Sequence[Perturbation] = (), own_share: float = 0) -> None:
        self._rng, self._own, self._own_share, self._left = rng, own, own_share * bool(own), 0

    def _pick(self, members: Sequence[Perturbation], shares: Sequence[float]) -> Perturbation:
        member, share = self._rng.integers([len(members), len(shares)]).tolist()
        picked: Perturbation = members[member].weakened(shares[share])
        return picked

    def _draw(self) -> None:
        rng = self._rng
        if rng.random() < self._own_share:
            layers, self._negative = [self._pick(self._own, (0.5, 0.75, 1, 1, 1))], False
        else:
            layers = [self._pick(group, SHARES) for chance, group in GROUPS if rng.random() < chance]
            self._negative = rng.random() < NEGATIVE
        self._effect = compose(*layers).start(int(rng.integers(2**62))) if layers else None
        self._known = all(part.kind.family != "own" for layer in layers for part in layer.layers())
        self._left, self._index = int(rng.integers(*SPELL)), 0

    def show(self, frame: Pixels) -> Shown:
        if not self._left:
            self._draw()
        self._left -= 1
        self._index += 1
        if self._known and max(frame.shape) > LARGEST:  # a user's function gets frames of the size that it expects
            frame = fit(frame, LARGEST)
        truth = np.full(7, 0 if self._known else np.nan, np.float32)
        if self._effect:
            frame = self._effect.frame(frame, self._index - 1)
            height, width = frame.shape[:2]
            to_pixels = np.array([[width, 0, width - 1], [0, height, height - 1], [0, 0, 2]]) / 2
            truth[:6] += (np.linalg.solve(to_pixels, self._effect.movement @ to_pixels) - np.eye(3))[:2].ravel() / UNIT
        truth[6] += self._negative
        return Shown(~frame if self._negative else frame, truth)
