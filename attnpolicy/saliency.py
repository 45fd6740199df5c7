"""Maps that ask the policy itself: blur one spot of its input at a time, and see how its values change.

`perturbation` is the score of Greydanus et al. (2018), and `sarfa` that of Puri et al. (2020), on the same probes.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from attnpolicy.frames import Floats, Pixels

BLUR_SIGMA, MASK_SIGMA, STRIDE = 3, 5, 5  # in pixels of the network's input
REFINE = 0.2  # a coarse probe with this share of the largest effect has its neighbours probed too
BATCH = 16  # probes that stay in the processor's cache
NOISE = 1e-5  # of the largest value: rounding alone moves values this much between batches


@lru_cache(maxsize=16)
def _profiles(length: int) -> Floats:  # [probes, length]
    """The masks along one axis, centred on equal cells, so that resizing their scores puts each in its place."""
    count = -(-length // STRIDE)
    centres = (np.arange(count) + 0.5) * length / count - 0.5
    return np.asarray(np.exp(-0.5 * ((np.arange(length) - centres[:, None]) / MASK_SIGMA) ** 2), np.float32)


class Probes:
    """The probes of one stack. Run each of `batches` through the network, and pass its values to `record`.

    Probes that change no pixel are skipped. Of the rest, every second one in each direction comes first, and then those
    around the ones that mattered. The others' values are interpolated.
    """

    def __init__(self, observation: Pixels, refine: float = REFINE) -> None:  # [planes, h, w]
        self._observation, self._refine, self._clean = observation, refine, observation.astype(np.float32)
        self._change = blurred(self._clean, BLUR_SIGMA) - self._clean
        self._down, self._across = _profiles(observation.shape[1]), _profiles(observation.shape[2])
        largest = (self._down[:, :, None] * np.abs(self._change).max(axis=0)).max(axis=1)  # [rows, w]
        self._known = (largest[:, None] * self._across).max(axis=2) < 0.5  # [rows, columns]
        self._running: tuple[Any, Any] | None = None

    def batches(self, size: int = BATCH) -> Iterator[Pixels]:
        yield self._observation[None]
        coarse = np.zeros_like(self._known)
        coarse[::2, ::2] = True
        yield from self._probe(coarse, size)
        effects = np.linalg.norm(self._effects, axis=2)
        mattered = coarse & (effects >= self._refine * effects.max())
        yield from self._probe(cv2.dilate(mattered.astype(np.uint8), np.ones((3, 3), np.uint8)) > 0, size)

    def _probe(self, wanted: NDArray[np.bool_], size: int) -> Iterator[Pixels]:
        rows, columns = np.nonzero(wanted & ~self._known)
        for at in range(0, len(rows), size):
            self._running = row, column = rows[at : at + size], columns[at : at + size]
            stacks = (self._down[row, :, None] * self._across[column, None])[:, None] * self._change
            stacks += self._clean
            yield cast(Pixels, cv2.convertScaleAbs(stacks.reshape(len(row), -1))).reshape(stacks.shape)

    def record(self, values: Floats) -> None:  # [batch, actions]
        if self._running is None:
            self._values = values[0].astype(np.float64)
            self._usable = np.isfinite(self._values)  # a forbidden action may be worth minus infinity
            self._effects = np.zeros((*self._known.shape, self._usable.sum()))
            self._scale = np.abs(self._values[self._usable]).max(initial=0)
        else:
            effects = values[:, self._usable] - self._values[self._usable]
            self._effects[self._running] = np.where(np.abs(effects) > NOISE * self._scale, np.nan_to_num(effects), 0)
            self._known[self._running] = True

    def map(self, kind: str, action: int) -> Floats:  # [rows, columns], with 1 at its peak unless it is all 0
        if kind == "sarfa":
            values, chosen = self._values[self._usable], int(self._usable[:action].sum())
            scores = np.where(self._effects.any(axis=2), sarfa(values, values + self._effects, chosen), 0)
        else:
            scores = 0.5 * np.square(self._effects).sum(axis=2)
        around = [cv2.blur(grid, (3, 3), borderType=cv2.BORDER_CONSTANT) for grid in (scores, 1.0 * self._known)]
        scores = np.where(self._known, scores, around[0].clip(0) / around[1])
        return np.asarray(scores / (scores.max() or 1), np.float32)


def blurred(stack: Floats, sigma: float) -> Floats:
    return np.array([cv2.GaussianBlur(plane, (0, 0), sigma, borderType=cv2.BORDER_REFLECT) for plane in stack])


def sarfa(before: NDArray[Any], after: NDArray[Any], action: int) -> NDArray[Any]:  # [A], [..., A] -> [...]
    """The harmonic mean of how much likelihood the action loses, and how little the other actions' order changes."""
    if len(before) < 2:
        return np.zeros(after.shape[:-1])
    # From the others' share, which keeps its digits when the action's own is next to 1.
    was, now = (np.exp(np.delete(_log_softmax(values), action, axis=-1)).sum(axis=-1) for values in (before, after))
    lost = (now - was).clip(0)
    old, new = (_log_softmax(np.delete(values, action, axis=-1)) for values in (before, after))
    kept = 1 / (1 + (np.exp(new) * (new - old)).sum(axis=-1))
    return np.asarray(2 * kept * lost / (kept + lost))


def _log_softmax(values: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(values - np.logaddexp.reduce(values, axis=-1, keepdims=True))
