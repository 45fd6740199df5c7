"""A PyTorch network as a `Model`, so that it plays through the same pipeline and loop as a policy file."""

from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from attnpolicy.frames import Pixels
from attnpolicy.model import Carried, Outputs
from attnpolicy.spec import PolicySpec

from .devices import captured
from .networks import QNetwork, noiseless
from .settings import Recipe


class TorchModel:
    """Runs the network's current weights on batches of up to `batch` stacks. Only `exploring` adds chance."""

    version = "training"
    _outputs: tuple[Tensor, Tensor | None]

    def __init__(self, network: QNetwork, spec: PolicySpec, batch: int, exploring: Recipe | None = None) -> None:
        device = next(network.parameters()).device
        self.spec = spec
        self._network, self._exploring = network, exploring
        self._inputs = torch.zeros((batch, *spec.frames.observation_shape), dtype=torch.uint8, device=device)
        self._run = captured(self._forward, device)

    def _forward(self) -> None:
        with torch.no_grad(), nullcontext() if self._exploring else noiseless(self._network):
            self._outputs = self._network(self._inputs, self._exploring.raw_share if self._exploring else 0)

    def run(self, observations: Pixels, attention: bool = False, carried: Carried | None = None) -> Outputs:
        count = len(observations)
        self._inputs[:count] = torch.from_numpy(observations)
        self._run()
        values, maps = self._outputs
        return Outputs(
            values[:count].cpu().numpy(), maps[:count].cpu().numpy() if attention and maps is not None else None
        )


class Explorer:
    """A `Model` that sometimes plays at random, and then keeps to that action for a while (Dabney et al. 2021).

    Row i of every batch must be world i. Single random steps cancel out, so they never cross Freeway's road.
    """

    def __init__(self, model: TorchModel, worlds: int, longest: int) -> None:
        self.spec, self.version, self._model = model.spec, model.version, model
        self.epsilon = 0.0  # the share of steps that are random
        self.rng = np.random.default_rng(0)
        self.left, self._held = np.zeros((2, worlds), np.int64)  # each world's random steps to come, and their action
        self._lengths = np.arange(1, longest + 1)
        self._odds = self._lengths**-2.0 / (self._lengths**-2.0).sum()

    def run(self, observations: Pixels, attention: bool = False, carried: Carried | None = None) -> Outputs:
        outputs = self._model.run(observations, attention)
        chance = self.epsilon / (self.epsilon + (1 - self.epsilon) * (self._odds @ self._lengths))
        starts = (self.left == 0) & (self.rng.random(len(self.left)) < chance)
        self.left[starts] = self.rng.choice(self._lengths, starts.sum(), p=self._odds)
        self._held[starts] = self.rng.integers(len(self.spec.actions), size=starts.sum())
        [rows] = self.left.nonzero()
        outputs.values[rows, self._held[rows]] = np.inf
        self.left[rows] -= 1
        return outputs
