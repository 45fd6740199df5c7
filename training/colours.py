"""FIC's two-phase task: `--env attnpolicy.training.colours:Walls-v0 --set env.options.blocks=blue`."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from attnpolicy.frames import Pixels

COLOURS = {"red": (255, 0, 0), "blue": (0, 0, 255)}
LANES, CELL, STEPS = 5, 4, 10


class Walls(gymnasium.Env[Pixels, np.int64]):
    """A red wall and a blue wall cross five lanes, each with a gap of its own. Only one colour blocks the way.

    Each step shows new walls, and choosing the lane that is open earns 1. The other wall tells nothing, so a mask
    loses nothing by hiding it, until the colours swap their roles. Random play scores 2 of 10.
    """

    def __init__(self, blocks: str = "red") -> None:
        if blocks not in COLOURS:
            raise ValueError(f"blocks is red or blue, not {blocks!r}")
        self.blocks = blocks
        self.observation_space = spaces.Box(0, 255, (LANES * CELL, LANES * CELL, 3), np.uint8)
        self.action_space = spaces.Discrete(LANES)

    def _draw(self) -> Pixels:
        cells = np.zeros((LANES, LANES, 3), np.uint8)
        self.gaps = dict(zip(COLOURS, self.np_random.integers(LANES, size=2), strict=True))
        for name, row in zip(COLOURS, self.np_random.permutation(LANES), strict=False):
            cells[row, np.arange(LANES) != self.gaps[name]] = COLOURS[name]
        return cells.repeat(CELL, axis=0).repeat(CELL, axis=1)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Pixels, dict[str, Any]]:
        super().reset(seed=seed)
        self.steps = 0
        return self._draw(), {}

    def step(self, action: np.int64) -> tuple[Pixels, float, bool, bool, dict[str, Any]]:
        reward = float(action == self.gaps[self.blocks])
        self.steps += 1
        return self._draw(), reward, self.steps == STEPS, False, {}


gymnasium.register("Walls-v0", f"{__name__}:Walls")
