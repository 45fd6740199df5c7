"""Actions that do not depend on which games share a batch.

ONNX Runtime rounds a row's last bits differently in batches of different sizes. Between two nearly equal actions that
can decide, and the game then takes another path. So the answer that counts is the one for the row alone.
"""

from copy import copy

import numpy as np

from attnpolicy.frames import Pixels
from attnpolicy.local import LocalPolicy
from attnpolicy.model import Carried, OnnxModel, Outputs
from attnpolicy.policy import Policy

NEAR = 1e-4  # of the best value, or of 1 if that is more: 50 times what batching moves a shipped agent's values by


class Steady:
    """A `Model` that works near ties out again, alone."""

    def __init__(self, model: OnnxModel) -> None:
        self._model, self.spec, self.version = model, model.spec, model.version

    def run(self, observations: Pixels, attention: bool = False, carried: Carried | None = None) -> Outputs:
        if len(observations) == 1:
            return self._model.run(observations, attention, carried)
        if carried or self.spec.int8:  # a state keeps such a difference, and int8 can round it up to a whole step
            rows = [slice(at, at + 1) for at in range(len(observations))]
            alone = [self.run(observations[r], attention, carried and Carried(*(c[r] for c in carried))) for r in rows]
            joined = (None if parts[0] is None else np.concatenate(parts) for parts in zip(*alone, strict=True))
            return Outputs._make(joined)
        outputs = self._model.run(observations, attention)
        best = outputs.values.max(axis=1, keepdims=True)
        rivals = (outputs.values >= best - NEAR * np.maximum(1, np.abs(best))).sum(axis=1)
        for at in np.flatnonzero(rivals > 1):
            outputs.values[at] = self._model.run(observations[at : at + 1]).values[0]
        return outputs


def steadied(policy: Policy) -> Policy:
    """Only a policy file can be: a server makes its own batches, and a function has none."""
    if not (isinstance(policy, LocalPolicy) and isinstance(policy.model, OnnxModel)):
        return policy
    steady = copy(policy)
    steady.model = Steady(policy.model)
    return steady
