"""Policies that run in this process."""

import os
import time
from collections.abc import Sequence

import numpy as np

from attnpolicy.agents import find
from attnpolicy.frames import Floats, Pixels
from attnpolicy.model import Carried, Model, OnnxModel, precise
from attnpolicy.policy import Policy
from attnpolicy.saliency import Probes
from attnpolicy.turn import PROBED, Answer, Query, Turn


def answer(model: Model, queries: Sequence[Query]) -> list[Answer]:
    """Run queries as one batch, and pick each one's best action. Of the maps, this gives only `attention`."""
    began = time.monotonic()
    observations, states, rewards, kinds = zip(*queries, strict=True)
    batch = np.array(observations) if len(queries) > 1 else observations[0][None]
    values, maps, after = model.run(batch, "attention" in kinds, carry(model, states, rewards))
    seconds = time.monotonic() - began
    return [
        Answer(
            action,
            values[row],
            maps[row] if maps is not None and kinds[row] == "attention" else None,
            None if after is None else after[row].copy(),  # a view would keep the whole batch alive
            model.version,
            seconds,
        )
        for row, action in enumerate(values.argmax(axis=1).tolist())
    ]


def carry(model: Model, states: Sequence[Floats | None], rewards: Sequence[float]) -> Carried | None:
    """A batch's states and rewards, if the model takes them."""
    if not model.spec.state_size:
        return None
    blank = np.zeros(model.spec.state_size, np.float32)
    return Carried(np.array([blank if s is None else s for s in states]), np.array(rewards, np.float32))


def values_instead(model: Model, query: Query, stacks: Pixels) -> Floats:
    """The values, in full precision, if the query's episode had seen each of these stacks. Its state stays as it is."""
    carried = carry(model, [query.state] * len(stacks), [query.reward] * len(stacks))
    return precise(model).run(stacks, False, carried).values


def probe(model: Model, query: Query) -> Probes:
    probes = Probes(query.observation)
    for stacks in probes.batches():
        probes.record(values_instead(model, query, stacks))
    return probes


class LocalPolicy(Policy):
    """A policy around any `Model`."""

    def __init__(self, name: str, model: Model) -> None:
        self.name, self.version, self.spec, self.model = name, model.version, model.spec, model

    def _answer(self, turn: Turn) -> list[Answer]:
        queries = list(turn.queries())
        answers = answer(self.model, queries)
        for at, query in enumerate(queries):
            if query.saliency in PROBED:
                answers[at] = answers[at]._replace(
                    saliency=probe(self.model, query).map(query.saliency, answers[at].action)
                )
        return answers


def load(source: str | os.PathLike[str], *, threads: int = 1, device: str = "cpu") -> LocalPolicy:
    """Load a shipped agent by name, or a policy file by path. `threads` is how many cores one call may use."""
    path = find(source)
    policy = LocalPolicy(path.stem, OnnxModel(path, threads, device))
    policy.source = os.fspath(source)
    return policy
