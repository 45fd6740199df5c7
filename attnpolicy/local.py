"""Policies that run in this process."""

import os
from collections.abc import Sequence

import numpy as np

from attnpolicy.agents import find
from attnpolicy.frames import Pixels
from attnpolicy.model import Model, OnnxModel
from attnpolicy.policy import Answer, Policy, Query


def answer(model: Model, observations: Sequence[Pixels], maps: Sequence[bool]) -> list[Answer]:
    """Run stacks as one batch and pick each one's best action, with its map where `maps` is true."""
    values, attention = model.run(np.array(observations), any(maps))
    return [
        Answer(action, values[row], attention[row] if attention is not None and maps[row] else None)
        for row, action in enumerate(values.argmax(axis=1).tolist())
    ]


class LocalPolicy(Policy):
    """A policy around any `Model`."""

    def __init__(self, name: str, model: Model) -> None:
        super().__init__(name, model.spec)
        self.model = model

    def _answer(self, queries: list[Query]) -> list[Answer]:
        return answer(self.model, [q.observation for q in queries], [q.saliency is not None for q in queries])


def load(source: str | os.PathLike[str], *, threads: int = 1) -> LocalPolicy:
    """Load a shipped agent by name, or a policy file by path. `threads` is how many cores one call may use."""
    path = find(source)
    return LocalPolicy(path.stem, OnnxModel(path, threads))
