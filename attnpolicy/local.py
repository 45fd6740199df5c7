"""Policies that run in this process."""

import os
import time
from collections.abc import Sequence

import numpy as np

from attnpolicy.agents import find
from attnpolicy.model import Carried, Model, OnnxModel
from attnpolicy.policy import Policy
from attnpolicy.turn import Answer, Query, Turn


def answer(model: Model, queries: Sequence[Query]) -> list[Answer]:
    """Run queries as one batch, and pick each one's best action."""
    began = time.monotonic()
    observations, states, rewards, kinds = zip(*queries, strict=True)
    carried = None
    if model.spec.state_size:
        blank = np.zeros(model.spec.state_size, np.float32)
        carried = Carried(np.array([blank if s is None else s for s in states]), np.array(rewards, np.float32))
    batch = np.array(observations) if len(queries) > 1 else observations[0][None]
    values, maps, after = model.run(batch, any(kinds), carried)
    seconds = time.monotonic() - began
    return [
        Answer(
            action,
            values[row],
            maps[row] if maps is not None and kinds[row] else None,
            None if after is None else after[row].copy(),  # a view would keep the whole batch alive
            model.version,
            seconds,
        )
        for row, action in enumerate(values.argmax(axis=1).tolist())
    ]


class LocalPolicy(Policy):
    """A policy around any `Model`."""

    def __init__(self, name: str, model: Model) -> None:
        self.name, self.version, self.spec, self.model = name, model.version, model.spec, model

    def _answer(self, turn: Turn) -> list[Answer]:
        return answer(self.model, list(turn.queries()))


def load(source: str | os.PathLike[str], *, threads: int = 1, device: str = "cpu") -> LocalPolicy:
    """Load a shipped agent by name, or a policy file by path. `threads` is how many cores one call may use."""
    path = find(source)
    return LocalPolicy(path.stem, OnnxModel(path, threads, device))
